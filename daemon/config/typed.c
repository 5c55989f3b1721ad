#include "daemon/config/typed.h"

#include <ctype.h>
#include <errno.h>
#include <iconv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "proto/basics.h"

#define FILE_BYTES_MAX MIB
#define ROOM (2 * FILE_BYTES_MAX)

static bool from_utf16(char *text, size_t *length)
{
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return false;
    char *utf8 = calloc(1, ROOM), *in = text, *out = utf8;
    size_t left = *length, room = ROOM - 1;
    bool converted = utf8 && iconv(converter, &in, &left, &out, &room) != (size_t)-1;
    if (converted) {
        *length = (size_t)(out - utf8);
        memcpy(text, utf8, *length + 1);
    }
    free(utf8);
    iconv_close(converter);
    return converted;
}

static void make_plain(char *text)
{
    static const struct {
        const char *fancy, *plain;
    } changes[] = {{"\uFEFF", ""},   {"\u200B", ""},   {"\u00A0", " "}, {"\u202F", " "}, {"\u3000", " "},
                   {"\u201C", "\""}, {"\u201D", "\""}, {"\u2018", "'"}, {"\u2019", "'"}};
    char *out = text;
    while (*text) {
        size_t i = 0;
        while (i < ARRAY_SIZE(changes) && strncmp(text, changes[i].fancy, strlen(changes[i].fancy)) != 0)
            i++;
        if (i == ARRAY_SIZE(changes)) {
            *out++ = *text++;
            continue;
        }
        text += strlen(changes[i].fancy);
        out = mempcpy(out, changes[i].plain, strlen(changes[i].plain));
    }
    *out = '\0';
}

static int read_text(FILE *file, const char *path, char *text, struct failure *failure)
{
    size_t length = fread(text, 1, FILE_BYTES_MAX + 1, file);
    if (ferror(file))
        return failure_set(failure, CAUSE_INVALID, "cannot read %s: %m; check the path given to --config",
                           path);
    if (length > FILE_BYTES_MAX)
        return failure_set(failure, CAUSE_INVALID,
                           "%s is larger than 1 MiB; check the path given to --config", path);
    bool wide = !memcmp(text, "\xFF\xFE", 2) || !memcmp(text, "\xFE\xFF", 2);
    if ((wide && !from_utf16(text, &length)) || strlen(text) != length)
        return failure_set(failure, CAUSE_INVALID, "%s is not text; save the file as UTF-8", path);
    make_plain(text);
    return 0;
}

int typed_read_file(const char *path, char **text, struct failure *failure)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return failure_set(failure, CAUSE_INVALID, "cannot read %s: %m; check the path given to --config",
                           path);
    char *bytes = calloc(1, ROOM);
    int status = bytes ? read_text(file, path, bytes, failure)
                       : failure_set(failure, CAUSE_NO_MEMORY, "out of memory");
    fclose(file);
    if (status < 0)
        free(bytes);
    else
        *text = bytes;
    return status;
}

char *typed_next_line(char **rest)
{
    char *line = *rest, *end = line + strcspn(line, "\r\n");
    *rest = *end ? end + 1 + (end[0] == '\r' && end[1] == '\n') : NULL;
    *end = '\0';
    return line;
}

char *typed_trim(char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    for (char *end = text + strlen(text); end > text && isspace((unsigned char)end[-1]);)
        *--end = '\0';
    return text;
}

static bool is_comment(const char *text)
{
    return *text == '#' || *text == ';';
}

char *typed_value(char *text)
{
    text = typed_trim(text);
    char *closing = *text == '"' || *text == '\'' ? strchr(text + 1, *text) : NULL;
    const char *after = closing ? closing + 1 + strspn(closing + 1, " \t") : NULL;
    if (after && (!*after || is_comment(after))) {
        *closing = '\0';
        return text + 1;
    }
    for (char *at = text; *at; at++) {
        if (is_comment(at) && (at == text || isspace((unsigned char)at[-1]))) {
            *at = '\0';
            break;
        }
    }
    return typed_trim(text);
}
