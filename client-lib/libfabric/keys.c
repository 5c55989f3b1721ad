#include "client-lib/libfabric/keys.h"

#include "client-lib/libfabric/mr.h"

#define POSTED_QUESTIONS 8
#define CACHED_KEYS_MAX 4096U
#define ANSWER_TIMEOUT_MS 60000

static int await_question(struct op *op)
{
    struct endpoint *endpoint = op->endpoint;
    const struct gpurdma_copy_opts opts = op_opts(op, TOPIC_QUESTION, endpoint->domain->service.queue);
    return op_started(op,
                      gpurdma_recv(endpoint->inner, GPURDMA_ANY_PEER, 0, 0, NULL, 0, &opts, &op->request));
}

static void describe_key(const struct domain *domain, uint64_t key, struct key_answer *answer)
{
    const struct mr *mr = mr_find(domain, key);
    *answer = (struct key_answer){.version = PROTOCOL_VERSION};
    if (!mr)
        return;
    answer->access = mr->remote_access;
    answer->lasting = domain->own_keys;
    answer->base = domain->virtual_addresses ? (uintptr_t)mr->address : 0;
    answer->size = mr->size;
    memcpy(answer->token, mr->token, sizeof(answer->token));
}

static void on_reply_ended(struct op *op, const struct gpurdma_completion *completion)
{
    (void)completion;
    op_free(op->endpoint->domain, op);
}

/* An answer has an op of its own, so that an asker who is stopped holds up no other. */
static void reply(struct endpoint *endpoint, const struct gpurdma_completion *question)
{
    struct op *op = op_new(endpoint, INTERNAL, 0, NULL, on_reply_ended);
    if (!op)
        return;
    if (!(op->extra = malloc(sizeof(struct key_answer)))) {
        op_free(endpoint->domain, op);
        return;
    }
    describe_key(endpoint->domain, question->data, op->extra);
    struct gpurdma_copy_opts opts = op_opts(op, TOPIC_ANSWER, endpoint->domain->service.queue);
    opts.flags = GPURDMA_BUFFERED;
    op_started(op, gpurdma_send(endpoint->inner, question->peer, question->tag, op->extra,
                                sizeof(struct key_answer), &opts, &op->request));
}

static void on_question(struct op *op, const struct gpurdma_completion *completion)
{
    if (op->endpoint->closing) {
        op_free(op->endpoint->domain, op);
        return;
    }
    if (completion->status == 0 || completion->status == -EMSGSIZE)
        reply(op->endpoint, completion);
    await_question(op);
}

int keys_serve(struct endpoint *endpoint)
{
    int status = service_start(endpoint->domain);
    for (int i = 0; i < POSTED_QUESTIONS && status == 0; i++) {
        struct op *op = op_new(endpoint, INTERNAL, 0, NULL, on_question);
        status = op ? await_question(op) : -FI_ENOMEM;
    }
    return status;
}

void key_put(struct remote_key *key)
{
    if (--key->users)
        return;
    if (key->region)
        gpurdma_release(key->region);
    free(key);
}

void key_expire(struct endpoint *endpoint, struct remote_key *key)
{
    if (!key->cached)
        return;
    key->cached = false;
    HASH_DELETE(hh, endpoint->remote_keys, key);
    key_put(key);
}

void keys_forget(struct endpoint *endpoint)
{
    struct remote_key *key = endpoint->remote_keys;
    HASH_CLEAR(hh, endpoint->remote_keys);
    for (struct remote_key *next; key; key = next) {
        next = key->hh.next;
        key_put(key);
    }
}

static int take_answer(struct endpoint *endpoint, struct remote_key *key,
                       const struct gpurdma_completion *completion, const char **cause)
{
    struct key_answer *answer = &key->answer;
    *cause = completion->status == -ETIMEDOUT
                 ? "the target does not answer; check that it runs, and has FI_RMA"
                 : completion->cause;
    if (completion->status && completion->status != -EMSGSIZE)
        return completion->status;
    *cause = "the target runs another version of the provider; upgrade the older";
    if (completion->message_bytes != sizeof(*answer) || answer->version != PROTOCOL_VERSION)
        return -EPROTONOSUPPORT;
    *cause = "the target has no region with this key and remote access; check the key and the address";
    if (!answer->access)
        return -EKEYREVOKED;
    *cause = "the target's region cannot be attached; run with FI_LOG_LEVEL=warn to see why";
    answer->token[sizeof(answer->token) - 1] = '\0';
    int status = answer->size ? gpurdma_attach_set(endpoint->domain->client, answer->token,
                                                   GPURDMA_ATTACH_NO_WAIT, &key->region, 1)
                              : 0;
    fabric_failure(status);
    return status;
}

static void on_answer(struct op *op, const struct gpurdma_completion *completion)
{
    struct endpoint *endpoint = op->endpoint;
    struct remote_key *key = op->entry.op_context;
    const char *cause;
    int status = take_answer(endpoint, key, completion, &cause);
    key->known = status == 0;
    for (struct key_waiter *waiter; (waiter = list_pop(&key->waiters, struct key_waiter, link));)
        waiter->resume(waiter, status, cause);
    if (status < 0)
        key_expire(endpoint, key);
    key_put(key); // NOLINT(clang-analyzer-unix.Malloc): the question has a use of its own
    op_free(endpoint->domain, op);
}

/* If the question cannot be delivered, the receive from that peer fails too. */
static int ask(struct endpoint *endpoint, struct remote_key *key)
{
    struct op *op = op_new(endpoint, INTERNAL, 0, key, on_answer);
    if (!op)
        return -EAGAIN;
    uint64_t serial = ++endpoint->last_question;
    struct gpurdma_copy_opts question = op_opts(NULL, TOPIC_QUESTION, endpoint->domain->service.queue),
                             answer = op_opts(op, TOPIC_ANSWER, endpoint->domain->service.queue);
    question.flags = GPURDMA_WITH_DATA;
    question.data = key->name.key;
    answer.timeout_ms = ANSWER_TIMEOUT_MS;
    int status = gpurdma_send(endpoint->inner, key->name.peer, serial, NULL, 0, &question, NULL);
    if (status == 0)
        status = gpurdma_recv(endpoint->inner, key->name.peer, serial, GPURDMA_EXACT_TAG, &key->answer,
                              sizeof(key->answer), &answer, &op->request);
    if (status == 0)
        key->users++;
    else
        op_free(endpoint->domain, op);
    return status;
}

static int key_add(struct endpoint *endpoint, struct key_name name, struct remote_key **added)
{
    if (HASH_COUNT(endpoint->remote_keys) == CACHED_KEYS_MAX)
        key_expire(endpoint, endpoint->remote_keys); /* the oldest */
    struct remote_key *key = calloc(1, sizeof(*key));
    if (!key)
        return -ENOMEM;
    key->name = name;
    list_init(&key->waiters);
    int status = ask(endpoint, key);
    if (status < 0) {
        free(key);
        return status;
    }
    HASH_ADD(hh, endpoint->remote_keys, name, sizeof(name), key);
    key->cached = key->hh.tbl;
    key->users += key->cached;
    *added = key;
    return 0;
}

int key_get(struct endpoint *endpoint, struct key_name name, struct remote_key **key)
{
    struct remote_key *found;
    HASH_FIND(hh, endpoint->remote_keys, &name, sizeof(name), found);
    int status = found ? 0 : key_add(endpoint, name, &found);
    if (status != 0)
        return status;
    found->users++;
    *key = found;
    return 0;
}
