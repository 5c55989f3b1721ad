#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "client-lib/ctl/print.h"
#include "client-lib/ctl/verbs.h"
#include "proto/keyfile.h"
#include "proto/shm.h"
#include "proto/text.h"

int verb_keygen(const struct options *options, struct failure *failure)
{
    uint8_t key[KEYFILE_KEY_BYTES];
    random_fill(key, sizeof(key));
    int error = keyfile_write(options->operand, key, failure);
    explicit_bzero(key, sizeof(key));
    if (error)
        return error;
    char path[PATH_MAX];
    text_clean(path, sizeof(path), options->operand);
    if (!options->json) {
        printf("wrote %s; copy it to every node, and give it to gpurdmad with --key-file\n", path);
        return 0;
    }
    json_t *result = json_pack("{ss}", "file", path);
    print_json(result);
    json_decref(result);
    return 0;
}
