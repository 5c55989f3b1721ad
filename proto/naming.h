/* What a published name may be. */
#pragma once

#include "proto/basics.h"

#define NAME_TEXT_MAX 256 /* with its NUL */
#define NAME_SPACE_MAX 64 /* likewise */
#define NAME_VALUE_MAX 512

enum name_kind { NAME_TOKEN = 1, NAME_ENDPOINT };

/* Both return why the text will not do, or NULL. */
const char *name_problem(const char *name);
const char *name_space_problem(const char *name_space);
/* How many bytes of "HOST:PORT/name" are HOST:PORT; 0 if the text is a plain name. */
size_t name_address_length(const char *text);
const char *name_kind_text(unsigned kind);
