/* The three steps of changing the cluster key. Every node takes each before any takes the next. */
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "client-lib/ctl/print.h"
#include "client-lib/ctl/verbs.h"
#include "proto/keyfile.h"
#include "proto/shm.h"
#include "proto/text.h"

static int add_key(struct keyfile *file, struct failure *failure)
{
    if (file->count > 1)
        return failure_set(failure, CAUSE_INVALID, "the key is being changed already; go on with 'rekey %s'",
                           file->has_next ? "use" : "drop");
    file->has_next = true;
    random_fill(file->keys[file->count++], KEYFILE_KEY_BYTES);
    return 0;
}

static int use_key(struct keyfile *file, struct failure *failure)
{
    if (file->count < 2)
        return failure_set(failure, CAUSE_INVALID, "the file has no other key; begin with 'rekey add'");
    if (!file->has_next)
        return failure_set(failure, CAUSE_INVALID, "the new key is in use already; go on with 'rekey drop'");
    file->has_next = false;
    for (size_t i = 0; i < KEYFILE_KEY_BYTES; i++) {
        uint8_t old = file->keys[0][i];
        file->keys[0][i] = file->keys[file->count - 1][i];
        file->keys[file->count - 1][i] = old;
    }
    return 0;
}

static int drop_keys(struct keyfile *file, struct failure *failure)
{
    if (file->count < 2)
        return failure_set(failure, CAUSE_INVALID, "the file has no other key than the one in use");
    if (file->has_next)
        return failure_set(failure, CAUSE_INVALID, "the new key is not in use yet; run 'rekey use' first");
    file->count = 1;
    return 0;
}

static const struct step {
    const char *name;
    int (*take)(struct keyfile *file, struct failure *failure);
    const char *outcome, *next;
} steps[] = {
    {"add", add_key, "also accepts a new key", ", then run 'rekey use'"},
    {"use", use_key, "uses the new key, and still accepts the former", ", then run 'rekey drop'"},
    {"drop", drop_keys, "accepts only the key in use", ""},
};

static void print_outcome(const struct options *options, const struct step *step, unsigned keys)
{
    char path[PATH_MAX];
    text_clean(path, sizeof(path), options->second_operand);
    if (!options->json) {
        printf("%s %s; copy it to every node, run 'gpurdmactl reload' on each%s\n", path, step->outcome,
               step->next);
        return;
    }
    json_t *result = json_pack("{ss si}", "file", path, "keys", (int)keys);
    print_json(result);
    json_decref(result);
}

int verb_rekey(const struct options *options, struct failure *failure)
{
    const struct step *step = steps;
    while (strcmp(step->name, options->operand) != 0)
        if (++step == steps + ARRAY_SIZE(steps))
            return failure_set(failure, CAUSE_INVALID, "rekey takes add, use or drop, and then the key file");
    struct keyfile file;
    int error = keyfile_load(options->second_operand, &file, failure);
    if (error)
        return error;
    if (!(file.cluster = keyfile_cluster(&file)))
        error = failure_set(failure, CAUSE_INVALID, "OpenSSL gives no HMAC; check its configuration");
    error = error ?: step->take(&file, failure) ?: keyfile_replace(options->second_operand, &file, failure);
    if (!error)
        print_outcome(options, step, file.count);
    explicit_bzero(&file, sizeof(file));
    return error;
}
