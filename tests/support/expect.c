#include "tests/support/expect.h"

#include <stdio.h>
#include <string.h>

#include "tests/support/check.h"

void expect_no_text(const char *text, const char *part)
{
    if (strstr(text, part))
        fail_because("'%s' is in: %s", part, text);
}

char *output_of_success(struct output output)
{
    if (output.status)
        fail_because("status %d: %s%s", output.status, output.out, output.err);
    return output.out;
}

void file_write(const char *path, const char *contents)
{
    FILE *file = fopen(path, "we");
    require(file);
    int written = fputs(contents, file);
    require(fclose(file) == 0 && written >= 0);
}
