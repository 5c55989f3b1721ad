/* Other addresses at which a link's node is said to be.
 *
 * Any client can make up a token with a true node id and a false address. So an address that differs from the
 * one in use does not replace it until the node has answered there, and the link does not fail while one is
 * still being tried. */
#include <stdlib.h>

#include "daemon/peers/peers.h"
#include "proto/text.h"

/* A real peer needs only a few round trips, so the oldest give way. */
#define CLAIMS_TRIED 16U
#define CLAIMS_MAX (64 * CLAIMS_TRIED) /* until the control thread gets to them */

struct claim_of_address {
    struct link *link;
    struct list in_link; /* the latest last */
    struct dial *dial;
    bool refuted; /* in this attempt */
    char address[ADDRESS_MAX];
};

static void stop_trying(struct claim_of_address *claim)
{
    dial_cancel(claim->dial);
    claim->dial = NULL;
    claim->refuted = false;
}

static void free_claim(struct claim_of_address *claim)
{
    stop_trying(claim);
    list_remove(&claim->in_link);
    claim->link->control->claim_count--;
    free(claim);
}

void claims_add(struct link *link, const char *address)
{
    struct link_control *control = link->control;
    list_for_each (struct claim_of_address, claim, &control->claims, in_link)
        if (strcmp(claim->address, address) == 0)
            return;
    struct claim_of_address *claim = control->claim_count < CLAIMS_MAX ? calloc(1, sizeof(*claim)) : NULL;
    if (!claim)
        return;
    claim->link = link;
    text_clean(claim->address, sizeof(claim->address), address);
    list_append(&control->claims, &claim->in_link);
    control->claim_count++;
    control_post(link->node, &control->tend);
}

static void on_answered(void *owner, struct line *line, const Peer__Hello *hello,
                        const union endpoint *endpoint)
{
    (void)endpoint;
    struct claim_of_address *claim = owner;
    struct link *link = claim->link;
    line_close(line);
    claim->dial = NULL;
    claim->refuted = !is_node(&hello->node, &link->id);
    if (!claim->refuted)
        connect_redirect(link, hello);
}

static void on_failed(void *owner, const struct failure *failure, bool definite)
{
    (void)failure;
    struct claim_of_address *claim = owner;
    claim->dial = NULL;
    claim->refuted = definite;
}

void claims_tend(struct link *link)
{
    static const struct dial_handler handler = {.answered = on_answered, .failed = on_failed};
    struct link_control *control = link->control;
    list_for_each (struct claim_of_address, claim, &control->claims, in_link) {
        if (control->claim_count > CLAIMS_TRIED)
            free_claim(claim);
        else if (link->state == LINK_CONNECTING && link->node->peers->listener && !claim->dial &&
                 !claim->refuted)
            claim->dial = dial_start(link->node, claim->address, &handler, claim);
    }
}

bool claims_are_open(const struct link *link)
{
    list_for_each (struct claim_of_address, claim, &link->control->claims, in_link)
        if (!claim->refuted)
            return true;
    return false;
}

void claims_stop(struct link *link)
{
    list_for_each (struct claim_of_address, claim, &link->control->claims, in_link)
        stop_trying(claim);
}

void claims_drop(struct link *link)
{
    list_for_each (struct claim_of_address, claim, &link->control->claims, in_link)
        free_claim(claim);
}
