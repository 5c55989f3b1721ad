/* Text as editors save it and as people type and paste it. The functions work in place. */
#pragma once

#include "proto/cause.h"

/* Gives the file as UTF-8, for the caller to free: without byte-order marks, and with plain spaces and quotes
 * in place of a word processor's. */
int typed_read_file(const char *path, char **text, struct failure *failure);
/* Lines end with LF, CRLF or CR. *rest is NULL after the last one. */
char *typed_next_line(char **rest);
char *typed_trim(char *text);
/* Without the spaces and quotes around it, and the comment after it. */
char *typed_value(char *text);
