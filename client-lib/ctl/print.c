#include "client-lib/ctl/print.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "proto/number.h"
#include "proto/text.h"

#define COLUMNS_MAX 16
#define LABEL_WIDTH 26
#define GAP 2

void print_json(const json_t *value)
{
    json_dumpf(value, stdout, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(12));
    putchar('\n');
}

void print_line(const char *text)
{
    char clean[CELL_MAX];
    text_clean(clean, sizeof(clean), text);
    puts(clean);
}

static void format_scalar(char *text, size_t size, const json_t *value)
{
    if (json_string_length(value))
        text_clean(text, size, json_string_value(value));
    else if (json_is_integer(value))
        snprintf(text, size, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
    else if (json_is_real(value))
        snprintf(text, size, "%.1f", json_real_value(value));
    else if (json_is_boolean(value))
        snprintf(text, size, "%s", json_is_true(value) ? "yes" : "no");
    else
        snprintf(text, size, "-");
}

static void format_array(char text[CELL_MAX], const json_t *array)
{
    size_t used = 0;
    for (size_t i = 0; i < json_array_size(array) && used + 2 < CELL_MAX; i++) {
        if (i)
            text[used++] = ',';
        format_scalar(text + used, CELL_MAX - used, json_array_get(array, i));
        used = strlen(text);
    }
}

void format_field(char text[CELL_MAX], const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    if (json_array_size(value))
        format_array(text, value);
    else if (json_is_number(value) && strstr(key, "bytes"))
        format_size(text, CELL_MAX, json_number_value(value));
    else
        format_scalar(text, CELL_MAX, value);
}

static void print_field(const json_t *object, const char *key, int indent)
{
    char label[CELL_MAX], text[CELL_MAX];
    text_clean(label, sizeof(label), key);
    format_field(text, object, key);
    if (!indent && json_is_object(json_object_get(object, key)))
        puts(label);
    else
        printf("%*s%-*s %s\n", indent, "", LABEL_WIDTH - indent, label, text);
}

void print_fields(json_t *object)
{
    for (void *outer = json_object_iter(object); outer; outer = json_object_iter_next(object, outer)) {
        json_t *value = json_object_iter_value(outer);
        print_field(object, json_object_iter_key(outer), 0);
        for (void *inner = json_object_iter(value); inner; inner = json_object_iter_next(value, inner))
            print_field(value, json_object_iter_key(inner), GAP);
    }
}

static int display_width(const char *text)
{
    wchar_t wide[CELL_MAX];
    size_t count = mbstowcs(wide, text, ARRAY_SIZE(wide));
    int width = count == (size_t)-1 ? -1 : wcswidth(wide, count);
    return width < 0 ? (int)strlen(text) : width;
}

/* Line 0 is the heading. */
static void format_cell(char text[CELL_MAX], const json_t *rows, size_t line, const char *key)
{
    if (line) {
        format_field(text, json_array_get(rows, line - 1), key);
        return;
    }
    for (; *key; key++)
        *text++ = (char)toupper((unsigned char)*key);
    *text = '\0';
}

void print_table(const json_t *rows, const char *const *keys, const char *note)
{
    char text[CELL_MAX];
    int widths[COLUMNS_MAX] = {0};
    size_t lines = 1 + json_array_size(rows), columns = 0;
    if (lines == 1) {
        puts(note);
        return;
    }
    for (; keys[columns] && columns < COLUMNS_MAX; columns++)
        for (size_t line = 0; line < lines; line++) {
            format_cell(text, rows, line, keys[columns]);
            int width = display_width(text);
            widths[columns] = MAX(widths[columns], width);
        }
    for (size_t line = 0; line < lines; line++) {
        for (size_t column = 0; column < columns; column++) {
            format_cell(text, rows, line, keys[column]);
            printf("%s%*s", text, column + 1 < columns ? widths[column] + GAP - display_width(text) : 0, "");
        }
        putchar('\n');
    }
}

void print_answer(json_t *answer, bool as_json, void (*print)(json_t *answer))
{
    if (as_json)
        print_json(answer);
    else
        print(answer);
    json_decref(answer);
}
