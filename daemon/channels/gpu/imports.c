/* The memory that the agent has open. Regions of one GPU allocation share an import. */
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/channels/gpu/agent.h"

#define IPC_HANDLE_BYTES 64
#define NAME_BYTES_MIN 16
#define NAME_BYTES_MAX 64

static int compare_imports(const void *left, const void *right)
{
    const struct import *a = left, *b = right;
    if (a->chunk_count != b->chunk_count)
        return a->chunk_count < b->chunk_count ? -1 : 1;
    if (a->key_bytes != b->key_bytes)
        return a->key_bytes < b->key_bytes ? -1 : 1;
    int order = memcmp(a->uuid, b->uuid, sizeof(a->uuid));
    return order ? order : memcmp(a->key, b->key, a->key_bytes);
}

static struct import *import_new(struct agent *agent, size_t key_bytes)
{
    struct import *import = calloc(1, sizeof(*import) + key_bytes);
    if (!import)
        return NULL;
    import->agent = agent;
    import->key_bytes = key_bytes;
    list_init(&import->arrivals);
    list_init(&import->ops);
    list_append(&agent->imports, &import->link);
    return import;
}

static void close_fds(const int *fds, size_t count)
{
    for (size_t i = 0; fds && i < count; i++)
        close(fds[i]);
}

static void stop_sharing(struct import *import)
{
    if (import->shareable)
        tdelete(import, &import->agent->import_tree, compare_imports);
    import->shareable = false;
}

static void import_free(struct import *import)
{
    stop_sharing(import);
    list_remove(&import->link);
    close_fds(import->fds, import->chunk_count);
    free(import->fds);
    free(import);
}

/* The last descriptor of a chunk frees GPU memory, which is slow. */
static void close_chunks(struct work *work)
{
    struct import *import = container_of(work, struct import, freeing);
    close_fds(import->fds, import->chunk_count);
    import->chunk_count = 0;
}

static void chunks_closed(struct work *work)
{
    struct import *import = container_of(work, struct import, freeing);
    agent_answer(import->agent, import->closing);
    import_free(import);
}

static void closed(struct import *import)
{
    if (import->chunk_count)
        work_start(import->agent->node, &import->freeing, close_chunks, chunks_closed);
    else
        chunks_closed(&import->freeing);
}

static void close_answered(struct agent_request *request, const Agt__Reply *reply)
{
    struct import *import = container_of(request, struct import, request);
    /* An agent that was never told must not keep the memory. */
    if (reply->cause && import->agent->state != AGENT_STOPPED) {
        agent_lose(import->agent);
        agent_ask(import->agent, request);
        return;
    }
    closed(import);
}

static void import_close(struct import *import, struct agent_call *call)
{
    bool open = import->state == IMPORT_OPEN;
    stop_sharing(import);
    import->state = IMPORT_CLOSING;
    import->closing = call;
    if (!open) {
        closed(import);
        return;
    }
    agt__close__init(&import->message.close);
    import->message.close.address = import->mapping.address;
    import->request = (struct agent_request){.call = AGT__CALL__INIT, .answered = close_answered};
    import->request.call.body_case = AGT__CALL__BODY_CLOSE;
    import->request.call.close = &import->message.close;
    agent_ask(import->agent, &import->request);
}

static struct agent_memory *memory_new(struct import *import, uint64_t offset)
{
    struct agent_memory *memory = malloc(sizeof(*memory));
    if (!memory)
        return NULL;
    *memory = (struct agent_memory){.import = import, .offset = offset};
    list_append(&import->agent->memories, &memory->link);
    import->users++;
    return memory;
}

static void memory_drop(struct agent_memory *memory, struct agent_call *call)
{
    struct import *import = memory->import;
    list_remove(&memory->link);
    free(memory);
    if (--import->users)
        agent_answer(import->agent, call);
    else
        import_close(import, call);
}

/* Ends an agent_import whose import is open, or whose failure is set. */
static void arrive(struct agent_memory *memory)
{
    struct import *import = memory->import;
    struct agent_call *call = memory->call;
    if (!call->failure.cause && !range_fits(memory->offset, memory->region->size, import->mapping.size))
        failure_set(&call->failure, CAUSE_RANGE,
                    "the region leaves its GPU allocation of %llu bytes; check its offset and size",
                    (unsigned long long)import->mapping.size);
    if (call->failure.cause) {
        memory_drop(memory, call);
        return;
    }
    list_remove(&memory->link);
    list_append(&import->agent->memories, &memory->link);
    memory->region->agent_memory = memory;
    agent_answer(import->agent, call);
}

static void open_answered(struct agent_request *request, const Agt__Reply *reply)
{
    struct import *import = container_of(request, struct import, request);
    struct node *node = import->agent->node;
    const Agt__Mapping *mapping = reply->cause ? NULL : reply->mapping;
    import->state = mapping ? IMPORT_OPEN : IMPORT_CLOSED;
    if (mapping)
        import->mapping = (struct agent_side){mapping->address, mapping->size, mapping->place, 0};
    if (reply->text[0] && !list_empty(&import->ops))
        log_warning("%s", reply->text);

    for (struct op *op; (op = list_pop(&import->ops, struct op, link));)
        if (mapping)
            gpu_channel.start(node, op);
        else
            op_finish(node, op, reply->cause == CAUSE_NO_MEMORY ? CAUSE_NO_MEMORY : CAUSE_GPU_FAILED);

    struct list arrivals; /* the last to fail frees the import */
    list_take(&arrivals, &import->arrivals);
    for (struct agent_memory *memory; (memory = list_pop(&arrivals, struct agent_memory, link));) {
        if (!mapping)
            failure_set(&memory->call->failure, reply->cause ? reply->cause : CAUSE_GPU_FAILED, "%s",
                        reply->text);
        arrive(memory);
    }
}

static Agt__Call *begin_opening(struct import *import, const int *fds, size_t fd_count)
{
    import->state = IMPORT_OPENING;
    import->request = (struct agent_request){
        .call = AGT__CALL__INIT, .fds = fds, .fd_count = fd_count, .answered = open_answered};
    return &import->request.call;
}

static void open_gpu(struct import *import)
{
    Agt__OpenGpu *message = &import->message.gpu;
    agt__open_gpu__init(message);
    message->uuid = (ProtobufCBinaryData){sizeof(import->uuid), import->uuid};
    message->n_chunk_sizes = import->chunk_count;
    message->chunk_sizes = import->key;
    if (!import->chunk_count)
        message->ipc_handle = (ProtobufCBinaryData){import->key_bytes, (uint8_t *)import->key};
    Agt__Call *call = begin_opening(import, import->fds, import->chunk_count);
    call->body_case = AGT__CALL__BODY_OPEN_GPU;
    call->open_gpu = message;
    agent_ask(import->agent, &import->request);
}

/* The op that waits for this keeps the region's descriptor open. */
static void open_host(struct import *import, const struct region *region, const struct import *gpu)
{
    Agt__OpenHost *message = &import->message.host;
    memcpy(import->uuid, gpu->uuid, sizeof(import->uuid));
    agt__open_host__init(message);
    message->uuid = (ProtobufCBinaryData){sizeof(import->uuid), import->uuid};
    message->offset = region->fd_offset;
    message->size = region->size;
    Agt__Call *call = begin_opening(import, &region->fd, 1);
    call->body_case = AGT__CALL__BODY_OPEN_HOST;
    call->open_host = message;
    agent_ask(import->agent, &import->request);
}

static bool know_host_region(struct agent *agent, struct region *region)
{
    struct import *import = import_new(agent, 0);
    region->agent_memory = import ? memory_new(import, 0) : NULL;
    if (import && !region->agent_memory)
        import_free(import);
    return region->agent_memory;
}

bool imports_are_ready(struct agent *agent, struct op *op)
{
    struct region *sides[] = {op->dst.region, op->src.region};
    const struct region *gpu = sides[0]->gpu ? sides[0] : sides[1];
    for (size_t i = 0; i < ARRAY_SIZE(sides); i++) {
        if (!sides[i]->agent_memory && !know_host_region(agent, sides[i])) {
            op_finish(agent->node, op, CAUSE_NO_MEMORY);
            return false;
        }
        struct import *import = sides[i]->agent_memory->import;
        if (import->state == IMPORT_OPEN)
            continue;
        list_append(&import->ops, &op->link);
        if (import->state == IMPORT_CLOSED && sides[i]->gpu)
            open_gpu(import);
        else if (import->state == IMPORT_CLOSED)
            open_host(import, sides[i], gpu->agent_memory->import);
        return false;
    }
    return true;
}

static bool is_well_formed(const Ctl__GpuExport *export)
{
    return export->uuid.len == sizeof(((struct import *)NULL)->uuid) &&
           export->ipc_handle.len == (export->n_chunks ? 0 : IPC_HANDLE_BYTES) &&
           export->chunks_name.len <= NAME_BYTES_MAX;
}

static struct import *describe_export(struct agent *agent, const Ctl__GpuExport *export,
                                      ProtobufCBinaryData name)
{
    struct import *import = import_new(agent, export->n_chunks * sizeof(uint64_t) + name.len);
    if (!import)
        return NULL;
    import->chunk_count = export->n_chunks;
    memcpy(import->uuid, export->uuid.data, sizeof(import->uuid));
    for (size_t i = 0; i < export->n_chunks; i++)
        import->key[i] = export->chunks[i]->size;
    if (name.len)
        memcpy(import->key + export->n_chunks, name.data, name.len);
    return import;
}

/* Whoever knows a handle or a name may open that memory, so sharing gives a client nothing new. */
static struct import *import_for(struct agent *agent, const Ctl__GpuExport *export)
{
    ProtobufCBinaryData name = export->n_chunks ? export->chunks_name : export->ipc_handle;
    struct import *import = describe_export(agent, export, name);
    if (!import || name.len < NAME_BYTES_MIN)
        return import;
    struct import **found = tsearch(import, &agent->import_tree, compare_imports);
    if (!found || *found == import) {
        import->shareable = found;
        return import;
    }
    import_free(import);
    return *found;
}

/* Takes the descriptors if it succeeds. */
static struct agent_memory *memory_for(struct agent *agent, const Ctl__GpuExport *export, const int *fds)
{
    struct import *import = import_for(agent, export);
    if (!import)
        return NULL;
    bool first = !import->users, keeps_fds = first && import->chunk_count;
    int *kept = keeps_fds ? calloc(import->chunk_count, sizeof(int)) : NULL;
    struct agent_memory *memory = keeps_fds && !kept ? NULL : memory_new(import, export->offset);
    if (!memory) {
        free(kept);
        if (first)
            import_free(import);
    } else if (kept) {
        import->fds = memcpy(kept, fds, import->chunk_count * sizeof(int));
    } else {
        close_fds(fds, export->n_chunks);
    }
    return memory;
}

void agent_import(struct region *region, const Ctl__GpuExport *export, const int *fds,
                  struct agent_call *call)
{
    struct agent *agent = region->node->agent;
    struct agent_memory *memory = is_well_formed(export) ? memory_for(agent, export, fds) : NULL;
    call->failure.cause = CAUSE_NONE;
    if (!memory) {
        if (is_well_formed(export))
            failure_set(&call->failure, CAUSE_NO_MEMORY, "%s", cause_text(CAUSE_NO_MEMORY));
        else
            failure_set(&call->failure, CAUSE_INVALID,
                        "the GPU export is malformed; use libgpurdma to make it");
        close_fds(fds, export->n_chunks);
        agent_answer(agent, call);
        return;
    }
    struct import *import = memory->import;
    memory->region = region;
    memory->call = call;
    if (import->state == IMPORT_OPEN) {
        arrive(memory);
        return;
    }
    list_remove(&memory->link);
    list_append(&import->arrivals, &memory->link);
    if (import->state == IMPORT_CLOSED)
        open_gpu(import);
}

void agent_forget(struct region *region, struct agent_call *call)
{
    struct agent_memory *memory = region->agent_memory;
    region->agent_memory = NULL;
    call->failure.cause = CAUSE_NONE;
    memory_drop(memory, call);
}

void imports_lose(struct agent *agent)
{
    list_for_each (struct import, import, &agent->imports, link)
        if (import->state == IMPORT_OPEN)
            import->state = IMPORT_CLOSED;
}

static void free_memories(struct list *memories)
{
    for (struct agent_memory *memory; (memory = list_pop(memories, struct agent_memory, link));)
        free(memory);
}

void imports_free(struct agent *agent)
{
    free_memories(&agent->memories);
    for (struct import *import; (import = list_pop(&agent->imports, struct import, link));) {
        free_memories(&import->arrivals);
        import_free(import);
    }
}
