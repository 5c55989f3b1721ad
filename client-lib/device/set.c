/* Tells daemons about sets of device queues, and speaks for them while there is none. */
#include "client-lib/device/set.h"

#include <inttypes.h>
#include <string.h>

#include "client-lib/device/device.h"

static uint64_t *word_at(const gpurdma_device *set, uint64_t offset)
{
    return (uint64_t *)((uint8_t *)set->memory->address + offset);
}

static uint64_t *progress_of(const gpurdma_device *set, uint32_t queue)
{
    return word_at(set, set->map.progress + (uint64_t)queue * DEVICE_LINE_BYTES);
}

static void stop_queues(const gpurdma_device *set, enum cause cause)
{
    for (uint32_t queue = 0; queue < set->shape.queues; queue++)
        device_raise(progress_of(set, queue), cause);
}

static Ctl__Device message_for(const gpurdma_device *set, Ctl__Device__Step step)
{
    Ctl__Device body = set->shape;
    body.step = step;
    body.memory = set->memory->handle;
    body.regions = set->handles;
    body.n_regions = step == CTL__DEVICE__STEP__START ? body.region_count : 0;
    return body;
}

/* Returns the refusal's cause through the pointer, and 0, unless the call itself fails. */
static int ask(const gpurdma_device *set, Ctl__Device__Step step, enum cause *refusal)
{
    Ctl__Device body = message_for(set, step);
    Ctl__Call call = CALL_OF(DEVICE, device, &body);
    struct message reply;
    int status = call_exchange(set->client, &call, NULL, 0, &reply);
    if (status != 0)
        return status;
    *refusal = reply_status(reply_body(&reply)) < 0 ? reply_body(&reply)->cause ?: CAUSE_INVALID : CAUSE_NONE;
    message_free(&reply);
    return 0;
}

/* With the mutex, for the steps that cannot fail. */
static int tell(const gpurdma_device *set, Ctl__Device__Step step)
{
    Ctl__Device body = message_for(set, step);
    Ctl__Call call = CALL_OF(DEVICE, device, &body);
    return call_start(set->client, &call, NULL, 0, NULL);
}

/* A daemon that does not know the set has nothing to stop. */
static int withdraw(const gpurdma_device *set)
{
    enum cause ignored;
    return set->refused ? 0 : ask(set, CTL__DEVICE__STEP__CLOSE, &ignored);
}

/* Within an operation. After an interruption, the next daemon hears of a listed set anyway. */
static int introduce(gpurdma_device *set)
{
    enum cause refusal = CAUSE_NONE;
    int status = ask(set, CTL__DEVICE__STEP__OPEN, &refusal);
    set->refused = status != 0 || refusal;
    if (set->refused)
        return status != 0 ? status : cause_status(refusal);
    pthread_mutex_lock(&set->client->mutex);
    status = tell(set, CTL__DEVICE__STEP__START);
    pthread_mutex_unlock(&set->client->mutex);
    return status;
}

static bool list_set(gpurdma_device *set)
{
    gpurdma_client *client = set->client;
    uint64_t taken = 0;
    _Static_assert(DEVICE_SETS_MAX == 64, "a bit for each");
    pthread_mutex_lock(&client->mutex);
    list_for_each (gpurdma_device, other, &client->devices, link)
        taken |= 1ULL << other->shape.number;
    if (~taken) {
        set->shape.number = (uint32_t)__builtin_ctzll(~taken);
        list_append(&client->devices, &set->link);
    }
    pthread_mutex_unlock(&client->mutex);
    return ~taken;
}

static void unlist_set(gpurdma_device *set)
{
    pthread_mutex_lock(&set->client->mutex);
    list_remove(&set->link);
    pthread_mutex_unlock(&set->client->mutex);
}

static int enrol(gpurdma_client *client, void *argument, bool online)
{
    (void)client, (void)online;
    gpurdma_device *set = argument;
    if (!list_set(set))
        return fail(-EDQUOT, "this client has its limit of %u sets of device queues; close one",
                    DEVICE_SETS_MAX);
    int status = introduce(set);
    if (status != 0) {
        withdraw(set);
        unlist_set(set);
    }
    return status;
}

int set_enrol(gpurdma_device *set)
{
    return link_run(set->client, 0, enrol, set);
}

static int set_check(const gpurdma_device *set)
{
    return set ? client_check(set->client) : fail_null("device");
}

static int leave(gpurdma_client *client, void *argument, bool online)
{
    (void)client;
    int status = online ? withdraw(argument) : 0;
    if (status == 0)
        unlist_set(argument);
    return status;
}

int gpurdma_device_close(gpurdma_device *device)
{
    int status = set_check(device);
    if (status == 0)
        status = link_run(device->client, LINK_OFFLINE_TOO, leave, device);
    if (status < 0)
        return status;
    gpurdma_region *memory = device->memory;
    stop_queues(device, CAUSE_CANCELLED);
    set_free(device, false);
    return gpurdma_release(memory);
}

static int wipe(gpurdma_device *set)
{
    size_t queue_bytes = (size_t)set->shape.queues * DEVICE_LINE_BYTES;
    struct failure failure;
    if (!set->gpu)
        memset(set->host_counters, 0, queue_bytes);
    else if (queue_memory_clear(set->gpu, queue_bytes, &failure) < 0)
        return fail_with(&failure);
    pthread_mutex_lock(&set->client->mutex);
    memset(set->memory->address, 0, set->map.values);
    if (set->notifications_released)
        device_raise(word_at(set, set->map.alarms) + DEVICE_ALARM_WORDS, CAUSE_RELEASED);
    pthread_mutex_unlock(&set->client->mutex);
    return 0;
}

static int renew(gpurdma_client *client, void *argument, bool online)
{
    (void)client, (void)online;
    gpurdma_device *set = argument;
    int status = withdraw(set);
    if (status != 0)
        return status;
    status = wipe(set);
    if (status == 0)
        status = introduce(set);
    if (status != 0)
        stop_queues(set, CAUSE_CANCELLED);
    return status;
}

int gpurdma_device_reset(gpurdma_device *device)
{
    int status = set_check(device);
    return status < 0 ? status : link_run(device->client, 0, renew, device);
}

int gpurdma_device_status(gpurdma_device *device, unsigned queue, uint64_t *succeeded)
{
    int status = set_check(device);
    if (status < 0)
        return status;
    if (queue >= device->shape.queues)
        return fail(-EINVAL, "there is no queue %u; the set has %u", queue, device->shape.queues);
    uint64_t progress = __atomic_load_n(progress_of(device, queue), __ATOMIC_ACQUIRE);
    enum cause cause = device_cause(progress);
    if (succeeded)
        *succeeded = progress >> DEVICE_STATUS_BITS;
    if (!cause)
        return 0;
    return fail(-(int)(uint8_t)progress,
                "device queue %u stopped at entry %" PRIu64 ", until gpurdma_device_reset: %s", queue,
                progress >> DEVICE_STATUS_BITS, cause_text(cause));
}

/* A daemon that comes later begins attentive. */
int gpurdma_device_wake(gpurdma_device *device)
{
    int status = set_check(device);
    if (status < 0)
        return status;
    pthread_mutex_lock(&device->client->mutex);
    if (link_online(&device->client->link))
        status = tell(device, CTL__DEVICE__STEP__WAKE);
    pthread_mutex_unlock(&device->client->mutex);
    return status == CALL_INTERRUPTED ? 0 : status;
}

int devices_restate(gpurdma_client *client)
{
    list_for_each (gpurdma_device, set, &client->devices, link) {
        enum cause refusal = region_lost(set->memory);
        int status = refusal ? 0 : ask(set, CTL__DEVICE__STEP__OPEN, &refusal);
        if (status != 0)
            return status;
        if ((set->refused = refusal))
            stop_queues(set, refusal);
    }
    return 0;
}

int devices_resume(gpurdma_client *client)
{
    list_for_each (gpurdma_device, set, &client->devices, link) {
        int status = set->refused ? 0 : tell(set, CTL__DEVICE__STEP__START);
        if (status != 0)
            return status;
        client->devices_are_served = true;
    }
    return 0;
}

void devices_fail(gpurdma_client *client, enum cause cause)
{
    list_for_each (gpurdma_device, set, &client->devices, link)
        stop_queues(set, cause);
}

void devices_drop_region(gpurdma_region *region)
{
    list_for_each (gpurdma_device, set, &region->client->devices, link) {
        uint64_t *alarms = word_at(set, set->map.alarms);
        if (set->notifications == region) {
            set->notifications = NULL;
            set->notifications_released = true;
            device_raise(&alarms[DEVICE_ALARM_WORDS], CAUSE_RELEASED);
        }
        for (uint32_t i = 0; i < set->shape.region_count; i++) {
            if (set->handles[i] == region->handle) {
                set->handles[i] = 0;
                device_raise_region(alarms, i, CAUSE_RELEASED);
            }
        }
    }
}

static int withdraw_all(gpurdma_client *client, void *argument, bool online)
{
    (void)argument;
    int status = 0;
    list_for_each (gpurdma_device, set, &client->devices, link)
        status = online && status == 0 ? withdraw(set) : status;
    return status;
}

void devices_stop(gpurdma_client *client)
{
    if (list_empty(&client->devices))
        return;
    link_run(client, LINK_OFFLINE_TOO, withdraw_all, NULL);
    pthread_mutex_lock(&client->mutex);
    devices_fail(client, CAUSE_CANCELLED);
    pthread_mutex_unlock(&client->mutex);
}

/* All are stopped first, since freeing one waits for the kernels of every other. */
void devices_free(gpurdma_client *client, bool forked)
{
    if (!forked)
        devices_fail(client, CAUSE_CANCELLED);
    for (gpurdma_device *set; (set = list_pop(&client->devices, gpurdma_device, link));)
        set_free(set, forked);
}
