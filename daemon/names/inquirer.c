#include "daemon/names/inquirer.h"

#include "daemon/names/table.h"
#include "daemon/peers/link.h"

#define LINK_INQUIRERS_MAX 65536U

struct inquirer {
    uint64_t serial;
    UT_hash_handle hh;
    struct link *link;
    struct seeker seeker;
};

static void answer(struct link *link, uint64_t serial, enum cause cause, const struct name_value *value)
{
    Peer__Named named = PEER__NAMED__INIT;
    named.serial = serial;
    named.cause = cause;
    if (value) {
        named.kind = value->kind;
        named.value = value->bytes;
    }
    ledger_send(link, PEER__MESSAGE__BODY_NAMED, &named.base);
}

static void inquirer_free(struct link *link, struct inquirer *inquirer)
{
    seeker_stop(&inquirer->seeker);
    HASH_DELETE(hh, link->ledger.names.inquirers, inquirer);
    free(inquirer);
}

static void on_found(struct seeker *seeker, const struct name_value *value)
{
    struct inquirer *inquirer = container_of(seeker, struct inquirer, seeker);
    answer(inquirer->link, inquirer->serial, value ? CAUSE_NONE : CAUSE_NAME_UNKNOWN, value);
    inquirer_free(inquirer->link, inquirer);
}

static enum cause inquirer_start(struct link *link, const Peer__Lookup *lookup, const struct name_key *key)
{
    if (HASH_COUNT(link->ledger.names.inquirers) == LINK_INQUIRERS_MAX)
        return CAUSE_QUOTA;
    struct inquirer *inquirer = calloc(1, sizeof(*inquirer));
    if (!inquirer)
        return CAUSE_NO_MEMORY;
    *inquirer = (struct inquirer){.serial = lookup->serial, .link = link, .seeker.found = on_found};
    HASH_ADD(hh, link->ledger.names.inquirers, serial, sizeof(inquirer->serial), inquirer);
    if (!inquirer->hh.tbl) {
        free(inquirer);
        return CAUSE_NO_MEMORY;
    }
    if (seeker_start(link->node, &inquirer->seeker, key, !lookup->wait))
        return CAUSE_NONE;
    inquirer_free(link, inquirer);
    return CAUSE_NO_MEMORY;
}

bool inquirer_ask(struct link *link, const Peer__Lookup *lookup)
{
    struct name_key key;
    if (!key_read(&key, lookup))
        return false;
    inquirer_withdraw(link, lookup->serial);
    enum cause cause = inquirer_start(link, lookup, &key);
    if (cause)
        answer(link, lookup->serial, cause, NULL);
    return true;
}

void inquirer_withdraw(struct link *link, uint64_t serial)
{
    struct inquirer *inquirer;
    HASH_FIND(hh, link->ledger.names.inquirers, &serial, sizeof(serial), inquirer);
    if (inquirer)
        inquirer_free(link, inquirer);
}

void inquirers_drop(struct link *link)
{
    struct inquirer *inquirer = link->ledger.names.inquirers;
    HASH_CLEAR(hh, link->ledger.names.inquirers);
    for (struct inquirer *next; inquirer; inquirer = next) {
        next = inquirer->hh.next;
        seeker_stop(&inquirer->seeker);
        free(inquirer);
    }
}
