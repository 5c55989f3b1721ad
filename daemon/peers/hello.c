/* The Hello message. */
#include "daemon/channels/verbs/verbs.h"
#include "daemon/peers/peers.h"

void hello_init(struct node *node, Peer__Hello *hello)
{
    peer__hello__init(hello);
    hello->oldest_version = WIRE_VERSION_OLDEST;
    hello->newest_version = WIRE_VERSION;
    hello->node = (ProtobufCBinaryData){sizeof(node->id.bytes), node->id.bytes};
    hello->incarnation = node->peers->incarnation;
    hello->serial = ++node->peers->hello_serial;
    hello->address = node->advertise;
    hello->n_interfaces = interface_count(node);
    hello->interfaces = node->nics->interfaces;
    hello->only_interfaces = interfaces_are_named(&node->options.rails);
    hello->n_rails = node->rail_count;
    hello->rails = node->rail_count ? verbs_rails(node) : NULL;
}

int hello_send(struct line *line, Peer__Hello *hello)
{
    Peer__Message message = PEER__MESSAGE__INIT;
    message.body_case = PEER__MESSAGE__BODY_HELLO;
    message.hello = hello;
    return line_send(line, &message);
}

const Peer__Hello *hello_of(const Peer__Message *message)
{
    if (message->body_case != PEER__MESSAGE__BODY_HELLO)
        return NULL;
    const Peer__Hello *hello = message->hello;
    struct address address;
    bool sound = hello->node.len == sizeof(struct node_id) && address_parse(hello->address, &address) == 0;
    return sound ? hello : NULL;
}

bool is_node(const ProtobufCBinaryData *bytes, const struct node_id *id)
{
    return bytes->len == sizeof(id->bytes) && memcmp(bytes->data, id->bytes, sizeof(id->bytes)) == 0;
}
