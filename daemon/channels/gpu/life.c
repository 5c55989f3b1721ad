/* The agent's life: started on first need, reaped when it is lost, and started again at the next need. */
#include <errno.h>
#include <event2/event.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "daemon/base/log.h"
#include "daemon/channels/gpu/agent.h"
#include "daemon/peers/alarm.h"

/* The pause between two starts doubles for as long as agents die young. */
#define SHORTEST_PAUSE (50 * MILLISECOND)
#define LONGEST_PAUSE (2 * SECOND)
#define YOUNG (10 * SECOND)
/* So does the time for which a refusal stands, since its cause may be a driver that is still starting. */
#define SHORTEST_REFUSAL (200 * MILLISECOND)
#define LONGEST_REFUSAL (10 * SECOND)

/* Ops go on either way: those that need a request which has failed then fail with it. */
static void mark_stopped(struct agent *agent, void (*settle_requests)(struct agent *))
{
    struct list posted, unposted;
    agent->state = AGENT_STOPPED;
    jobs_lose(agent, &posted, &unposted);
    imports_lose(agent);
    settle_requests(agent);
    trials_begin(agent, &posted, &unposted);
}

static void refuse(struct agent *agent)
{
    log_warning("gpurdma-agent cannot serve: %s", agent->failure.text);
    agent->refusal = MIN(MAX(2 * agent->refusal, SHORTEST_REFUSAL), LONGEST_REFUSAL);
    agent->refused_until = agent->node->now + agent->refusal;
}

static void wait_for_exit(struct work *work)
{
    struct agent *agent = container_of(work, struct agent, reaping);
    TEMP_FAILURE_RETRY(waitpid(agent->pid, &agent->exit_status, 0));
}

/* Only now is it certain that the GPU copies no more. */
static void reaped(struct work *work)
{
    struct agent *agent = container_of(work, struct agent, reaping);
    int status = agent->exit_status;
    bool young = agent->node->now - agent->started_at < YOUNG;
    agent->pause = young ? MIN(MAX(2 * agent->pause, SHORTEST_PAUSE), LONGEST_PAUSE) : 0;
    if (!agent->failure.cause) {
        failure_set(&agent->failure, CAUSE_GPU_FAILED,
                    "gpurdma-agent ended with %s %d; see the daemon's log, and try again",
                    WIFSIGNALED(status) ? "signal" : "status",
                    WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status));
        log_warning("gpurdma-agent (pid %d) is gone; its work goes to the next one", (int)agent->pid);
    }
    mark_stopped(agent, agent->refusal ? requests_fail : requests_keep);
}

void agent_lose(struct agent *agent)
{
    if (agent->state != AGENT_STARTING && agent->state != AGENT_RUNNING)
        return;
    agent->state = AGENT_ENDING;
    kill(agent->pid, SIGKILL);
    requests_disconnect(agent);
    work_start(agent->node, &agent->reaping, wait_for_exit, reaped);
}

static void greeted(struct agent_request *request, const Agt__Reply *reply)
{
    struct agent *agent = container_of(request, struct agent, greeting);
    if (agent->state != AGENT_STARTING)
        return;
    if (reply->cause) {
        failure_set(&agent->failure, reply->cause, "%s", reply->text);
        refuse(agent);
        agent_lose(agent);
        return;
    }
    agent->state = AGENT_RUNNING;
    agent->refusal = 0;
    agent->lives++;
    log_info("gpurdma-agent runs as pid %d", (int)agent->pid);
}

static void greet(struct agent *agent)
{
    agt__hello__init(&agent->hello);
    agent->hello.oldest_version = AGENT_VERSION_OLDEST;
    agent->hello.newest_version = AGENT_VERSION;
    agent->hello_fds[0] = agent->jobs.ring_fd;
    agent->hello_fds[1] = agent->jobs.doorbell.fd;
    agent->greeting = (struct agent_request){
        .call = AGT__CALL__INIT, .fds = agent->hello_fds, .fd_count = 2, .answered = greeted};
    agent->greeting.call.body_case = AGT__CALL__BODY_HELLO;
    agent->greeting.call.hello = &agent->hello;
    list_append(agent->unsent.next, &agent->greeting.link); /* in front */
}

static int spawn_unlocked(struct agent *agent)
{
    pid_t pid = 0;
    node_unlock(agent->node);
    int socket = agent_spawn(agent->program, agent->lifeline[1], &pid);
    node_lock(agent->node);
    agent->pid = pid;
    return socket;
}

static void explain_failed_start(struct agent *agent, int error)
{
    bool shortage = error == ENOMEM || error == EMFILE || error == ENFILE || error == EAGAIN;
    failure_set(
        &agent->failure, shortage ? CAUSE_NO_MEMORY : CAUSE_GPU_FAILED,
        "the daemon cannot start gpurdma-agent (%s); %s", strerror(error),
        shortage ? "check its memory, LimitNOFILE= and TasksMax="
                 : "check that it is installed beside gpurdmad, which takes the CUDA Toolkit at build time");
}

static void start(struct agent *agent)
{
    int error = jobs_make_ring(agent);
    int socket = error ? error : spawn_unlocked(agent);
    if (socket < 0) {
        explain_failed_start(agent, -socket);
        refuse(agent);
        mark_stopped(agent, requests_fail);
        return;
    }
    agent->state = AGENT_STARTING;
    agent->started_at = agent->node->now;
    agent->failure.cause = CAUSE_NONE;
    greet(agent);
    if (requests_connect(agent, socket))
        agent_lose(agent);
}

static void start_when_allowed(struct agent *agent)
{
    uint64_t now = agent->node->now, allowed = agent->started_at + agent->pause;
    if (now < agent->refused_until) {
        mark_stopped(agent, requests_fail);
    } else if (now < allowed) {
        alarm_set(agent->restart, allowed - now + MICROSECOND);
    } else {
        start(agent);
    }
}

static void advance(struct task *task)
{
    struct agent *agent = container_of(task, struct agent, advance);
    if (agent->node->engine.quit)
        return; /* agent_close answers what is left */
    if (agent->refused_until == UINT64_MAX) {
        failure_set(&agent->failure, CAUSE_CANCELLED, "the daemon is stopping; ask its successor");
        agent_lose(agent);
    }
    if (agent->state == AGENT_STOPPED && !list_empty(&agent->unsent))
        start_when_allowed(agent);
    if (agent->state == AGENT_STARTING || agent->state == AGENT_RUNNING)
        requests_send(agent);
}

void agent_dismiss(struct node *node)
{
    node->agent->refused_until = UINT64_MAX;
    control_post(node, &node->agent->advance);
}

static void pause_over(evutil_socket_t fd, short events, void *context)
{
    struct agent *agent = context;
    (void)fd, (void)events;
    node_lock(agent->node);
    advance(&agent->advance);
    node_unlock(agent->node);
}

int agent_open(struct node *node)
{
    struct agent *agent = calloc(1, sizeof(*agent));
    if (!agent)
        return -ENOMEM;
    agent->restart = evtimer_new(node->events, pause_over, agent);
    if (!agent->restart || pipe2(agent->lifeline, O_CLOEXEC)) {
        int error = agent->restart ? -errno : -ENOMEM;
        if (agent->restart)
            event_free(agent->restart);
        free(agent);
        return error;
    }
    agent->node = node;
    agent->socket = -1;
    if (node->options.agent != AGENT_OFF)
        agent_find_program(agent->program);
    task_init(&agent->advance, advance);
    list_init(&agent->unsent);
    list_init(&agent->unanswered);
    list_init(&agent->imports);
    list_init(&agent->memories);
    jobs_init(agent);
    trials_init(&agent->trials);
    node->agent = agent;
    hours_begin(agent);
    return 0;
}

void agent_close(struct node *node)
{
    struct agent *agent = node->agent;
    if (!agent)
        return;
    if (agent->state == AGENT_STARTING || agent->state == AGENT_RUNNING) {
        kill(agent->pid, SIGKILL);
        wait_for_exit(&agent->reaping);
    }
    requests_disconnect(agent);
    failure_set(&agent->failure, CAUSE_CANCELLED, "the daemon is stopping; ask its successor");
    mark_stopped(agent, requests_fail);
    task_cancel(&agent->advance);
    hours_end(agent);
    event_free(agent->restart);
    imports_free(agent);
    jobs_free(agent);
    close(agent->lifeline[0]);
    close(agent->lifeline[1]);
    free(agent);
    node->agent = NULL;
}

bool agent_is_available(const struct node *node)
{
    return node->agent->program[0];
}

int agent_lifeline(const struct node *node)
{
    return node->agent->lifeline[0];
}
