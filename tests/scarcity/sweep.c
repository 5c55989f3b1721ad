#include "tests/scarcity/sweep.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "proto/message.h"

#define LASTING_NS (3 * MILLISECOND)
#define BYSTANDER_BYTES (4 * KIB)

struct ledgers {
    const char *const *environment;
    struct ledger *daemon, *agent;
};

/* A client that has nothing to do with the story. */
struct bystander {
    gpurdma_client *client;
    struct buffer *from, *to;
};

struct holdings {
    unsigned descriptors, mappings;
    int64_t blocks;
};

static void unmap_ledger(void *ledger)
{
    munmap(ledger, sizeof(struct ledger));
}

static struct ledger *ledger_new(const char *prefix, const char *program)
{
    int fd = must_sys(open(scoped_text("%s.%s", prefix, program), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
    must_sys(ftruncate(fd, sizeof(struct ledger)));
    struct ledger *ledger = mmap(NULL, sizeof(*ledger), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    require(ledger != MAP_FAILED);
    return cleanup_add(unmap_ledger, ledger);
}

static struct ledgers ledgers_new(void)
{
    const char *prefix = scratch_path("ledger");
    return (struct ledgers){words_join(WORDS(scoped_text("LD_PRELOAD=%s", beside_program("scarcity.so")),
                                             scoped_text(LEDGER_VARIABLE "=%s", prefix)),
                                       NULL),
                            ledger_new(prefix, "gpurdmad"), ledger_new(prefix, "gpurdma-agent")};
}

/* For addr2line. */
static const char *site_text(uint64_t site)
{
    return scoped_text("%s+%#x", watched_modules[site >> SITE_MODULE_SHIFT], (uint32_t)site);
}

static bool has_struck(const struct stage *stage)
{
    return __atomic_load_n(&stage->ledger->first_site, __ATOMIC_SEQ_CST) != 0;
}

void scarcity_begins(struct stage *stage)
{
    stage->ledger->first_site = 0;
    stage->ledger->lasts_ns = stage->lasts_ns;
    __atomic_store_n(&stage->ledger->countdown, stage->turn, __ATOMIC_SEQ_CST);
}

void scarcity_ends(const struct stage *stage)
{
    __atomic_store_n(&stage->ledger->countdown, 0, __ATOMIC_SEQ_CST);
    __atomic_store_n(&stage->ledger->ends_at, 0, __ATOMIC_SEQ_CST);
}

/* Runs at the case's end, and so after a failure too. */
static void leave_stage(void *object)
{
    const struct stage *stage = object;
    scarcity_ends(stage);
    if (stage->turn)
        printf("allocation %ld was failing%s, at %s\n", stage->turn,
               stage->lasts_ns ? " with those after it" : "", site_text(stage->ledger->first_site));
}

/* It may have cost the client its connection, or the daemon its link or its agent. */
static bool is_due_to_shortage(int status)
{
    return status == -ENOMEM || status == -EMFILE || status == -ECONNRESET || status == -ECONNREFUSED ||
           status == -EHOSTUNREACH;
}

struct attempt attempt_begin(struct stage *stage, const void *output, size_t size)
{
    struct attempt attempt = {.stage = stage, .output = output, .size = size, .began = clock_now()};
    require(size <= sizeof(attempt.before));
    memcpy(attempt.before, output, size);
    return attempt;
}

bool attempt_failed(struct attempt *attempt, const char *file, int line, const char *call, int status)
{
    if (status >= 0)
        return false;
    /* An attempt without an output may be of several calls, on other threads. */
    bool is_unexplained = attempt->output != &attempt->stage->turn && !*gpurdma_last_error();
    if (getenv("TEST_LOG_LEVEL"))
        printf("%ld: %.30s: %s: %s\n", attempt->stage->turn, call, strerrorname_np(-status),
               gpurdma_last_error());
    if (!has_struck(attempt->stage) ||
        !(is_due_to_shortage(status) || status == -attempt->stage->tolerated) || is_unexplained ||
        ms_since(attempt->began) > PATIENCE_MS)
        must_at(file, line, call, status);
    if (memcmp(attempt->before, attempt->output, attempt->size) != 0)
        fail_at(file, line, "%s has failed, and changed its output", call);
    scarcity_ends(attempt->stage);
    wait_a_little(file, line, call, attempt->began, PATIENCE_MS);
    return true;
}

static unsigned shared_mappings(pid_t pid)
{
    char line[512];
    unsigned count = 0;
    snprintf(line, sizeof(line), "/proc/%d/maps", pid);
    FILE *maps = fopen(line, "re");
    require(maps);
    while (fgets(line, sizeof(line), maps))
        count += strstr(line, "/memfd:gpurdma") != NULL;
    fclose(maps);
    return count;
}

static struct holdings holdings_of(pid_t pid)
{
    struct holdings holdings = {open_descriptors(pid), shared_mappings(pid), 0};
    for (size_t i = 0; pid == getpid() && i < LEDGER_SITES; i++)
        holdings.blocks += __atomic_load_n(&scarcity_ledger()->held[i].blocks, __ATOMIC_SEQ_CST);
    return holdings;
}

static void await_holdings(pid_t pid, struct holdings before)
{
    struct holdings now;
    wait_until((now = holdings_of(pid)).descriptors <= before.descriptors);
    wait_until(now.mappings <= before.mappings || shared_mappings(pid) <= before.mappings);
    wait_until(now.blocks <= before.blocks || holdings_of(pid).blocks <= before.blocks);
}

static void expect_all_freed(const struct ledger *ledger)
{
    for (size_t i = 0; i < LEDGER_SITES; i++)
        if (ledger->held[i].blocks)
            fail_because("%ld blocks from %s were never freed", ledger->held[i].blocks,
                         site_text(ledger->held[i].site));
}

static void expect_service(const struct bystander *bystander, uint64_t seed)
{
    buffer_fill(bystander->from, seed);
    must(copy_now(bystander->client, bystander->to->region, 0, bystander->from->region, 0, BYSTANDER_BYTES,
                  NULL));
    buffer_expect_all(bystander->to, seed);
}

static struct bystander bystander_new(const char *socket)
{
    struct bystander bystander = {.client = client_open_socket(socket)};
    bystander.from = buffer_new(bystander.client, MEMORY_SHARED, BYSTANDER_BYTES, 0);
    bystander.to = buffer_new(bystander.client, MEMORY_SHARED, BYSTANDER_BYTES, 0);
    expect_service(&bystander, 1);
    return bystander;
}

static struct daemon *start_daemon(const struct ledgers *ledgers)
{
    return daemon_start(&(struct daemon_options){.arguments = WORDS("--staging-bytes", "4M"),
                                                 .environment = ledgers ? ledgers->environment : NULL});
}

static int stride_of(const struct story *story)
{
    return story->stride && !getenv("TEST_THOROUGH") ? story->stride : 1;
}

/* Returns whether an allocation has failed. */
static bool tell_once(const struct story *story, struct stage *stage, const struct bystander *bystander)
{
    uint64_t mark = cleanup_mark();
    story->tell(stage);
    cleanup_to(mark);
    scarcity_ends(stage);
    expect_service(bystander, (uint64_t)stage->turn + 2);
    return has_struck(stage);
}

/* One life of the victim's daemon. Returns whether allocations are left to fail. */
static bool live_once(const struct story *story, struct stage *stage, const struct ledgers *ledgers)
{
    uint64_t mark = cleanup_mark();
    struct daemon *daemon = start_daemon(ledgers);
    if (story->victim == FAR_DAEMON || !story->two_nodes)
        stage->far = daemon;
    if (story->victim != FAR_DAEMON)
        stage->near = daemon;
    struct bystander bystander = bystander_new(daemon->socket);
    bool struck = true;
    if (story->cold) {
        stage->turn += stride_of(story);
        struck = tell_once(story, stage, &bystander);
    } else {
        tell_once(story, stage, &bystander);
        pid_t pid = story->victim == LIBRARY ? getpid() : daemon->pid;
        wait_until(daemon_number(daemon, "clients") == 1);
        for (struct holdings before = holdings_of(pid); struck; await_holdings(pid, before)) {
            stage->turn += stride_of(story);
            struck = tell_once(story, stage, &bystander);
        }
    }
    wait_until(daemon_number(daemon, "clients") == 1);
    cleanup_to(mark);
    expect_all_freed(ledgers->daemon);
    expect_all_freed(scarcity_ledger());
    return struck;
}

static struct stage *stage_new(struct ledger *ledger)
{
    struct stage *stage = scoped_alloc(sizeof(*stage));
    stage->ledger = ledger;
    return cleanup_add(leave_stage, stage);
}

static void conclude(struct stage *stage)
{
    require(stage->turn > 1);
    printf("the story ends before allocation %ld\n", stage->turn);
    stage->turn = 0;
}

void sweep(const void *argument)
{
    const struct story *story = argument;
    struct ledgers ledgers = ledgers_new();
    struct stage *stage = stage_new(story->victim == LIBRARY ? scarcity_ledger()
                                    : story->victim == AGENT ? ledgers.agent
                                                             : ledgers.daemon);
    if (story->two_nodes)
        stage->near = stage->far = start_daemon(NULL);
    for (int lasting = 0; lasting < (story->stride && !getenv("TEST_THOROUGH") ? 1 : 2); lasting++) {
        stage->lasts_ns = lasting ? LASTING_NS : 0;
        while (live_once(story, stage, &ledgers))
            continue;
        conclude(stage);
    }
}

static bool says(const struct process *process, const char *words)
{
    char *log = file_text(process->log);
    bool found = strstr(log, words);
    cleanup_now(log);
    return found;
}

void sweep_daemon_start(void)
{
    struct ledgers ledgers = ledgers_new();
    struct stage *stage = stage_new(ledgers.daemon);
    const char *socket = scratch_path("sock"), *key = new_key_file();
    const char *config = scratch_file("config", "staging-bytes = 4M\nrail-threads = yes\n");
    do {
        uint64_t mark = cleanup_mark();
        stage->turn++;
        scarcity_begins(stage);
        struct process *daemon =
            process_start(WORDS(beside_program("../bin/gpurdmad"), "--config", config, "--socket", socket,
                                "--listen", "127.0.0.1:0", "--key-file", key, "--verbs", "no"),
                          ledgers.environment);
        wait_until(process_has_ended(daemon) || says(daemon, "serving"));
        scarcity_ends(stage);
        if (daemon->ended) {
            require(has_struck(stage) && (daemon->status == 1 || daemon->status == 2));
            require(says(daemon, "memory") || says(daemon, "open files") || says(daemon, "thread"));
        } else {
            client_close(bystander_new(socket).client);
            process_signal(daemon, SIGINT);
            assert_int_equal(process_wait(daemon), 0);
            expect_all_freed(ledgers.daemon);
        }
        cleanup_to(mark);
    } while (has_struck(stage));
    conclude(stage);
}
