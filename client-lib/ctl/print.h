/* Prints JSON values, as they are or for people. Any value may be missing or of any type, and no string
 * reaches the terminal uncleaned. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

#define CELL_MAX 1024

/* One line of ASCII. */
void print_json(const json_t *value);
/* As one line. */
void print_line(const char *text);
/* An object's value as text, "-" if there is none. Keys with "bytes" in them get units. */
void format_field(char text[CELL_MAX], const json_t *object, const char *key);
/* A line for each key, with inner objects indented. */
void print_fields(json_t *object);
/* A row for each object and a column for each of the keys, which end with NULL; without rows, the note. */
void print_table(const json_t *rows, const char *const *keys, const char *note);
/* Prints the answer as JSON, or else in the verb's own way, and frees it. */
void print_answer(json_t *answer, bool as_json, void (*print)(json_t *answer));
