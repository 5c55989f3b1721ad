/* Paths: a folder under $TMPDIR that goes when the program ends, and the build's programs. The cleanup frees
 * the strings. */
#pragma once

/* A new path that ends in name; nothing is there yet. */
const char *scratch_path(const char *name);
const char *scratch_folder(const char *name);
/* A new file of mode 0600. */
const char *scratch_file(const char *name, const char *contents);
char *file_text(const char *path);

/* Relative to this executable's folder, as in beside_program("../bin/gpurdmad"). */
const char *beside_program(const char *relative);

/* For a program that ends without exit(). */
void scratch_remove(void);
