/* Finding the pairs that have news. A pair is watched while it is busy; otherwise the daemon marks its slot,
 * or the other library rings its socket. */
#include "client-lib/pairs/port.h"

#define ALWAYS_WATCHED 8U   /* with so few pairs, polling never makes a system call */
#define IDLE_POLLS 1024U    /* after which any further pair goes cold */
#define LOOK_WHEN_IDLE 128U /* polls between looks at the cold pairs' sockets */
#define LOOK_WHEN_BUSY 4096U

static uint64_t *own_asleep(const struct pair_state *state)
{
    return &state->words->sides[state->side].asleep;
}

void port_watch(struct pair_state *state)
{
    struct port *port = state->port;
    state->busy_at = port->polls;
    if (!list_empty(&state->in_watched))
        return;
    if (state->cold)
        shared_store(own_asleep(state), 0);
    port_unwatch(state);
    list_append(&port->watched, &state->in_watched);
    port->watched_count++;
}

void port_unwatch(struct pair_state *state)
{
    state->port->cold_count -= state->cold;
    state->port->watched_count -= !list_empty(&state->in_watched);
    state->cold = false;
    list_remove(&state->in_watched);
}

void port_report(struct pair_state *state)
{
    state->news = true;
    port_watch(state);
    progress_rouse(state->port->progress);
}

static inline bool has_record(const struct pair *pair)
{
    if (pair->in.position >= pair->in.limit)
        return false;
    uint64_t head = shared_check(pair_head(&pair->in));
    if (pair->on_this_node)
        return head >> 32 == record_stamp(pair->in.position);
    /* Nonsense counts, so that pair_peek finds it. */
    return (uint32_t)head > PAIR_RECORD_MAX ||
           pair->in.position + pair_span(pair, (uint32_t)head) <= pair->in.limit;
}

static __attribute__((noinline)) void check_room_and_end(struct pair_state *state)
{
    struct pair *pair = &state->pair;
    if (state->room_wanted && (state->room_wanted <= pair->out.limit ||
                               pair_find_room(pair, state->room_wanted - pair->out.position))) {
        state->room_wanted = 0;
        state->news = true;
    }
    if (state->ending && !pair->ended && !has_record(pair)) {
        pair->ended = state->ending;
        state->news = true;
    }
}

static inline bool has_news(struct pair_state *state)
{
    if (unlikely(state->room_wanted || state->ending))
        check_room_and_end(state);
    return state->news || has_record(&state->pair);
}

/* Returns false if news has come meanwhile. */
static bool put_to_sleep(struct pair_state *state, bool cool)
{
    if (state->socket >= 0 && !__atomic_exchange_n(own_asleep(state), 1, __ATOMIC_SEQ_CST))
        state->bells_asked++;
    if (has_news(state))
        return false;
    if (cool || state->socket < 0) {
        port_unwatch(state);
        state->cold = state->socket >= 0;
        state->port->cold_count += state->cold;
    }
    return true;
}

static __attribute__((noinline)) void disarm(struct port *port)
{
    port->armed = false;
    shared_store(&port->words->news.taker_asleep, 0);
    list_for_each (struct pair_state, state, &port->watched, in_watched)
        if (state->socket >= 0)
            shared_store(own_asleep(state), 0);
}

static inline bool must_look(const struct port *port)
{
    if (unlikely(shared_load(&port->words->notes)))
        return true;
    if (likely(!port->cold_count))
        return false;
    uint64_t interval = port->polls - port->busy_at < LOOK_WHEN_IDLE ? LOOK_WHEN_BUSY : LOOK_WHEN_IDLE;
    return port->polls - port->looked_at >= interval;
}

static inline bool has_marked_slots(const struct port *port)
{
    return port->slots && slot_set_any(&port->words->news);
}

/* The owner hears of a pair that the other side has begun with its first record, or never. */
static bool make_known(struct pair_state *state)
{
    state->known = has_record(&state->pair);
    if (!state->known && state->ending)
        pair_close(&state->pair);
    else if (state->known)
        return true;
    return false;
}

unsigned port_poll(struct port *port, struct pair **news, unsigned max)
{
    unsigned count = 0;
    port->polls++;
    if (unlikely(port->armed))
        disarm(port);
    if (must_look(port))
        port_look(port);
    if (has_marked_slots(port))
        slot_set_take(&port->words->news, slot_refresh, port);
    list_for_each (struct pair_state, state, &port->watched, in_watched) {
        if (unlikely(count == max)) { /* the next poll begins here */
            list_remove(&port->watched);
            list_append(&state->in_watched, &port->watched);
            break;
        }
        if (has_news(state)) {
            state->news = false;
            state->busy_at = port->busy_at = port->polls;
            if (likely(state->known) || make_known(state))
                news[count++] = &state->pair;
        } else if (state->kind == PAIR_MIRRORED) {
            port_unwatch(state);
        } else if (port->watched_count > ALWAYS_WATCHED && port->polls - state->busy_at > IDLE_POLLS) {
            put_to_sleep(state, true);
        }
    }
    return count;
}

bool port_arm(struct port *port)
{
    port->armed = true;
    shared_publish(&port->words->news.taker_asleep, 1);
    if (has_marked_slots(port) || shared_load(&port->words->notes))
        return false;
    list_for_each (struct pair_state, state, &port->watched, in_watched)
        if (!put_to_sleep(state, port->watched_count > ALWAYS_WATCHED))
            return false;
    return true;
}
