/* The [tenant NAME] sections: their settings, their sockets, and which one a tenant comes under. */
#include <errno.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "daemon/control/control.h"
#include "daemon/control/listener.h"
#include "daemon/tenants/tenant.h"

#define ANY_USER ((uid_t)-1)

struct section {
    const char *name;
    const char *socket, *socket_group, *user;
    uint64_t socket_mode;
    struct terms terms;
};

/* What the sections' texts stand for. */
struct bindings {
    size_t count;
    struct binding {
        struct listening *socket;
        uid_t uid;
        bool opened; /* by these bindings, which are not in force yet */
    } items[];
};

#define FIELD(name) offsetof(struct section, name)
#define LIMIT(quota)                                                                                         \
    FIELD(terms.limits[quota]), "unlimited", .least = 1, .most = INT64_MAX, .zero = "unlimited"

static const struct setting settings[] = {
    {"socket", SETTING_TEXT, FIELD(socket), .value_name = "PATH",
     .help = "a socket of the tenant's own; without it, the section is about the main socket"},
    {"socket-mode", SETTING_MODE, FIELD(socket_mode), "umask", .least = 0600, .zero = "umask",
     .help = "that socket's permissions"},
    {"socket-group", SETTING_TEXT, FIELD(socket_group), .value_name = "GROUP", .help = "that socket's group"},
    {"user", SETTING_TEXT, FIELD(user), .value_name = "USER",
     .help = "the one user that the section is about; without it, each user of the socket by itself"},
    {"max-clients", SETTING_NUMBER, LIMIT(QUOTA_CLIENTS), .help = "open clients"},
    {"max-regions", SETTING_NUMBER, LIMIT(QUOTA_REGIONS), .help = "registered regions"},
    {"max-pinned-bytes", SETTING_SIZE, LIMIT(QUOTA_PINNED_BYTES),
     .help = "memory that the daemon maps or registers with the NICs"},
    {"max-descriptors", SETTING_NUMBER, LIMIT(QUOTA_DESCRIPTORS),
     .help = "descriptors that the daemon holds"},
    {"weight", SETTING_NUMBER, FIELD(terms.weight), "1", .least = 1, .most = TENANT_WEIGHT_MAX,
     .help = "its part of the bandwidth when tenants compete"},
    {"bandwidth", SETTING_RATE, FIELD(terms.bandwidth), "unlimited", .least = 64 * KIB, .most = INT64_MAX,
     .zero = "unlimited", .help = "a cap on what its requests move to and from other nodes"},
};

static const struct section *section_at(const struct options *options, size_t index)
{
    return (const struct section *)options->tenants.items + index;
}

static const char *path_of(const struct options *options, const struct section *section)
{
    return section->socket ? section->socket : options->socket;
}

static int find_user(const struct section *section, uid_t *uid, struct failure *failure)
{
    *uid = ANY_USER;
    if (!section->user)
        return 0;
    char *end, room[4096];
    struct passwd entry, *found = NULL;
    unsigned long number = strtoul(section->user, &end, 10);
    if (getpwnam_r(section->user, &entry, room, sizeof(room), &found) == 0 && found)
        *uid = found->pw_uid;
    else if (end != section->user && !*end && number < ANY_USER)
        *uid = (uid_t)number;
    else
        return failure_set(failure, CAUSE_INVALID,
                           "[tenant %s] names the user '%s', who does not exist; give a name or a uid",
                           section->name, section->user);
    return 0;
}

static int check_section(const struct options *options, size_t index, struct failure *failure)
{
    const struct section *section = section_at(options, index);
    const char *path = path_of(options, section);
    uid_t uid, other_uid;
    if (find_user(section, &uid, failure) < 0)
        return -EINVAL;
    if (strlen(section->name) >= TENANT_NAME_MAX)
        return failure_set(failure, CAUSE_INVALID, "a tenant's name has more than %d bytes; shorten it",
                           TENANT_NAME_MAX - 1);
    if (!strcmp(path, options->admin_socket))
        return failure_set(failure, CAUSE_INVALID, "[tenant %s] names the admin socket; give it another path",
                           section->name);
    if (strcmp(path, options->socket) != 0 &&
        (!strcmp(section->name, "default") || !strcmp(section->name, "admin")))
        return failure_set(failure, CAUSE_INVALID,
                           "a socket is called '%s' already; give the tenant with %s another name",
                           section->name, path);
    bool sets_access = section->socket_mode || section->socket_group;
    if (sets_access && !strcmp(path, options->socket))
        return failure_set(failure, CAUSE_INVALID,
                           "[tenant %s] sets the main socket's mode or group; set them in [daemon]",
                           section->name);
    for (const struct section *other = section_at(options, 0); other != section; other++) {
        if (strcmp(path, path_of(options, other)) != 0)
            continue;
        if (sets_access)
            return failure_set(
                failure, CAUSE_INVALID,
                "[tenant %s] sets its socket's mode or group; set them in [tenant %s], which names it first",
                section->name, other->name);
        if (find_user(other, &other_uid, failure) == 0 && other_uid == uid)
            return failure_set(
                failure, CAUSE_INVALID,
                "[tenant %s] and [tenant %s] are about the same users; give one a socket or a user",
                other->name, section->name);
    }
    return 0;
}

static int check(const struct options *options, struct failure *failure)
{
    for (size_t i = 0; i < options->tenants.count; i++)
        if (check_section(options, i, failure) < 0)
            return -EINVAL;
    return 0;
}

static struct listening *socket_among(const struct bindings *bindings, const char *path)
{
    for (size_t i = 0; bindings && i < bindings->count; i++)
        if (!strcmp(bindings->items[i].socket->path, path))
            return bindings->items[i].socket;
    return NULL;
}

static bool is_first_of_its_socket(const struct bindings *bindings, size_t index)
{
    for (size_t i = 0; i < index; i++)
        if (bindings->items[i].socket == bindings->items[index].socket)
            return false;
    return true;
}

static void abandon(struct node *node, void *prepared)
{
    struct bindings *bindings = prepared;
    struct failure ignored;
    /* The sockets in force get their access back. */
    for (size_t i = 0; node->bindings && i < node->bindings->count; i++) {
        const struct section *section = section_at(&node->options, i);
        struct listening *socket = node->bindings->items[i].socket;
        if (socket != node->control->main_socket && is_first_of_its_socket(node->bindings, i))
            listening_set_access(socket, section->socket_group, (unsigned)section->socket_mode, &ignored);
    }
    for (size_t i = 0; i < bindings->count; i++)
        if (bindings->items[i].opened)
            listening_close(bindings->items[i].socket);
    free(bindings);
}

static int bind_section(struct node *node, const struct options *options, struct bindings *bindings,
                        struct failure *failure)
{
    const struct section *section = section_at(options, bindings->count);
    struct binding *binding = &bindings->items[bindings->count];
    const char *path = path_of(options, section);
    struct socket_spec spec = {section->name, path, section->socket_group, (unsigned)section->socket_mode,
                               false};
    if (find_user(section, &binding->uid, failure) < 0)
        return -EINVAL;
    binding->socket =
        !strcmp(path, options->socket) ? node->control->main_socket : socket_among(bindings, path);
    if (binding->socket)
        return 0;
    if ((binding->socket = socket_among(node->bindings, path)))
        return listening_set_access(binding->socket, spec.group, spec.mode, failure);
    binding->opened = true;
    return listening_open(node, &spec, &binding->socket, failure);
}

static int prepare(struct node *node, const struct options *next, void **prepared, struct failure *failure)
{
    struct bindings *bindings = calloc(1, sizeof(*bindings) + next->tenants.count * sizeof(struct binding));
    if (!bindings)
        return failure_set(failure, CAUSE_NO_MEMORY, "out of memory");
    for (; bindings->count < next->tenants.count; bindings->count++) {
        if (bind_section(node, next, bindings, failure) < 0) {
            abandon(node, bindings);
            return -EINVAL;
        }
    }
    *prepared = bindings;
    return 0;
}

/* A section about one user goes before one about all users of the socket. */
static const struct section *section_of(const struct tenant *tenant)
{
    const struct bindings *bindings = tenant->node->bindings;
    const struct section *found = NULL;
    for (size_t i = 0; bindings && i < bindings->count; i++) {
        const struct binding *binding = &bindings->items[i];
        if (binding->socket == tenant->socket &&
            (binding->uid == tenant->uid || (binding->uid == ANY_USER && !found)))
            found = section_at(&tenant->node->options, i);
    }
    return found;
}

void tenant_read_terms(struct tenant *tenant)
{
    const struct section *section = section_of(tenant);
    /* Clients whose socket has been taken out of the file stay, and must gain nothing by that. */
    if (!section && tenant->terms.weight && !tenant->socket->accepting)
        return;
    struct terms terms = section ? section->terms : (struct terms){.weight = 1};
    if (terms.bandwidth != tenant->terms.bandwidth) {
        tenant->paid_until = 0;
        turns_wake(&tenant->capped);
    }
    tenant->terms = terms;
    snprintf(tenant->name, sizeof(tenant->name), "%s", section ? section->name : "");
}

static void commit(struct node *node, const struct options *old, void *prepared)
{
    (void)old;
    struct bindings *before = node->bindings;
    node->bindings = prepared;
    for (size_t i = 0; before && i < before->count; i++) {
        struct listening *socket = before->items[i].socket;
        if (socket != node->control->main_socket && !socket_among(node->bindings, socket->path))
            listening_close(socket);
    }
    free(before);
    list_for_each (struct tenant, tenant, &node->tenants, in_node)
        tenant_read_terms(tenant);
}

int tenants_open(struct node *node, struct failure *failure)
{
    void *prepared = NULL;
    list_init(&node->tenants);
    int status = prepare(node, &node->options, &prepared, failure);
    node->bindings = prepared;
    return status;
}

void tenants_close(struct node *node)
{
    free(node->bindings);
}

const struct setting_table tenant_settings = {settings,
                                              ARRAY_SIZE(settings),
                                              offsetof(struct options, tenants),
                                              "tenant",
                                              sizeof(struct section),
                                              check,
                                              prepare,
                                              commit,
                                              abandon};
