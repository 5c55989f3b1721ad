/* Tasks for the control thread. */
#include <errno.h>
#include <event2/event.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "daemon/node.h"

/* One task to each hold of the lock, and none that was posted meanwhile, so that nobody else starves. */
static void run_tasks(evutil_socket_t fd, short what, void *argument)
{
    (void)what;
    struct node *node = argument;
    eventfd_t count;
    eventfd_read(fd, &count);

    struct list due;
    node_lock(node);
    list_take(&due, &node->mailbox.tasks);
    for (struct task *task; (task = list_pop(&due, struct task, link));) {
        task->run(task);
        node_unlock(node);
        node_lock(node);
    }
    node_unlock(node);
}

int mailbox_open(struct node *node)
{
    struct mailbox *mailbox = &node->mailbox;
    list_init(&mailbox->tasks);
    mailbox->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (mailbox->wake_fd < 0)
        return -errno;
    mailbox->event = event_new(node->events, mailbox->wake_fd, EV_READ | EV_PERSIST, run_tasks, node);
    return mailbox->event && event_add(mailbox->event, NULL) == 0 ? 0 : -ENOMEM;
}

void mailbox_drain(struct node *node)
{
    for (struct task *task; (task = list_pop(&node->mailbox.tasks, struct task, link));)
        task->run(task);
}

void mailbox_close(struct node *node)
{
    event_free(node->mailbox.event);
    close(node->mailbox.wake_fd);
}

void control_post(struct node *node, struct task *task)
{
    if (!list_empty(&task->link))
        return;
    if (list_empty(&node->mailbox.tasks))
        eventfd_write(node->mailbox.wake_fd, 1);
    list_append(&node->mailbox.tasks, &task->link);
}
