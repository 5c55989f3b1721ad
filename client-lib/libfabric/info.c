/* fi_getinfo: what the provider offers, cut down to what the hints ask for. */
#include "client-lib/libfabric/provider.h"

#include <strings.h>

#define PRIMARY_CAPS (FI_MSG | FI_TAGGED | FI_RMA | FI_DIRECTED_RECV | FI_HMEM)
#define MESSAGE_MODIFIERS (FI_SEND | FI_RECV)
#define RMA_MODIFIERS (FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)
#define DOMAIN_CAPS (FI_LOCAL_COMM | FI_REMOTE_COMM)
#define ALL_CAPS (PRIMARY_CAPS | MESSAGE_MODIFIERS | RMA_MODIFIERS | DOMAIN_CAPS | FI_MULTI_RECV | FI_SOURCE)
#define TX_CAPS (FI_MSG | FI_TAGGED | FI_RMA | FI_HMEM | FI_SEND | FI_READ | FI_WRITE)
#define RX_CAPS (ALL_CAPS & ~(FI_SEND | FI_READ | FI_WRITE | DOMAIN_CAPS))

#define QUEUE_SIZE 65536U
#define OBJECTS_MAX 1024U
#define REGIONS_MAX 65536U
#define ERROR_TEXT_BYTES 512U
#define MESSAGE_BYTES_MAX ((size_t)1 << 40)
#define ANY_64_BIT_TAG 0xAAAAAAAAAAAAAAAAULL

static bool is_other_name(const char *name)
{
    return name && strcasecmp(name, PROVIDER_NAME) != 0;
}

static const char *tx_obstacle(const struct fi_tx_attr *tx)
{
    if ((tx->caps & ~ALL_CAPS) || (tx->op_flags & ~TX_OP_FLAGS))
        return "tx_attr's caps or op_flags";
    if ((tx->msg_order & ~FI_ORDER_SAS) || tx->comp_order)
        return "an order other than FI_ORDER_SAS";
    if (tx->inject_size > INJECT_BYTES || tx->size > QUEUE_SIZE || tx->iov_limit > IOV_LIMIT ||
        tx->rma_iov_limit > 1)
        return "tx_attr's sizes";
    return NULL;
}

static const char *rx_obstacle(const struct fi_rx_attr *rx)
{
    if ((rx->caps & ~ALL_CAPS) || (rx->op_flags & ~RX_OP_FLAGS))
        return "rx_attr's caps or op_flags";
    if ((rx->msg_order & ~FI_ORDER_SAS) || rx->comp_order)
        return "an order other than FI_ORDER_SAS";
    return rx->size > QUEUE_SIZE || rx->iov_limit > IOV_LIMIT ? "rx_attr's sizes" : NULL;
}

static const char *endpoint_obstacle(const struct fi_ep_attr *ep)
{
    if (ep->type != FI_EP_UNSPEC && ep->type != FI_EP_RDM)
        return "an endpoint type other than FI_EP_RDM";
    if (ep->protocol != FI_PROTO_UNSPEC || ep->protocol_version > PROTOCOL_VERSION)
        return "the protocol";
    if (ep->max_order_raw_size || ep->max_order_war_size || ep->max_order_waw_size)
        return "ordered RMA";
    if (ep->tx_ctx_cnt > 1 || ep->rx_ctx_cnt > 1)
        return "scalable or shared contexts";
    return ep->max_msg_size > MESSAGE_BYTES_MAX || ep->auth_key_size ? "max_msg_size or auth_key" : NULL;
}

static const char *domain_obstacle(const struct fi_domain_attr *domain)
{
    if (is_other_name(domain->name) || (domain->caps & ~DOMAIN_CAPS) || domain->auth_key_size)
        return "domain_attr's name, caps or auth_key";
    if (domain->max_ep_tx_ctx > 1 || domain->max_ep_rx_ctx > 1 || domain->max_ep_stx_ctx ||
        domain->max_ep_srx_ctx)
        return "scalable or shared contexts";
    if (domain->cq_data_size > sizeof(uint64_t) || domain->mr_key_size > sizeof(uint64_t) ||
        domain->mr_iov_limit > 1 || domain->mr_cnt > REGIONS_MAX || domain->ep_cnt > OBJECTS_MAX ||
        domain->cq_cnt > OBJECTS_MAX || domain->cntr_cnt > OBJECTS_MAX)
        return "domain_attr's sizes or counts";
    return NULL;
}

const char *info_obstacle(const struct fi_info *hints)
{
    if (hints->caps & ~ALL_CAPS)
        return "some of the caps";
    if (hints->addr_format != FI_FORMAT_UNSPEC || hints->src_addr ||
        (hints->dest_addr && hints->dest_addrlen != GPURDMA_ADDRESS_BYTES))
        return "addresses other than those of fi_getname, or a chosen source address";
    if (hints->fabric_attr && is_other_name(hints->fabric_attr->name))
        return "the fabric's name";
    const char *obstacle = hints->ep_attr ? endpoint_obstacle(hints->ep_attr) : NULL;
    if (!obstacle && hints->tx_attr)
        obstacle = tx_obstacle(hints->tx_attr);
    if (!obstacle && hints->rx_attr)
        obstacle = rx_obstacle(hints->rx_attr);
    return !obstacle && hints->domain_attr ? domain_obstacle(hints->domain_attr) : obstacle;
}

static uint64_t choose_caps(const struct fi_info *hints)
{
    uint64_t caps = hints->caps | (hints->tx_attr ? hints->tx_attr->caps : 0) |
                    (hints->rx_attr ? hints->rx_attr->caps : 0);
    if (!caps)
        return ALL_CAPS;
    if (!(caps & (FI_MSG | FI_TAGGED | FI_RMA)))
        caps |= FI_MSG | FI_TAGGED | (caps & RMA_MODIFIERS ? FI_RMA : 0);
    if ((caps & (FI_MSG | FI_TAGGED)) && !(caps & MESSAGE_MODIFIERS))
        caps |= MESSAGE_MODIFIERS;
    if ((caps & FI_RMA) && !(caps & RMA_MODIFIERS))
        caps |= RMA_MODIFIERS;
    return caps | DOMAIN_CAPS;
}

/* No mode is needed. Virtual addresses and the provider's own keys are used if the program can take them. */
static int choose_mr_mode(uint32_t version, int wanted)
{
    if (wanted & (FI_MR_BASIC | FI_MR_SCALABLE))
        return wanted & FI_MR_BASIC ? FI_MR_BASIC : FI_MR_SCALABLE;
    return version < FI_VERSION(1, 5) ? FI_MR_SCALABLE : wanted & (FI_MR_VIRT_ADDR | FI_MR_PROV_KEY);
}

static struct fi_domain_attr describe_domain(uint32_t version, const struct fi_domain_attr *wanted)
{
    return (struct fi_domain_attr){
        .domain = wanted->domain,
        .name = PROVIDER_NAME,
        .threading = wanted->threading ? wanted->threading : FI_THREAD_SAFE,
        .control_progress = wanted->control_progress ? wanted->control_progress : FI_PROGRESS_AUTO,
        .data_progress = wanted->data_progress ? wanted->data_progress : FI_PROGRESS_AUTO,
        .resource_mgmt = FI_RM_ENABLED,
        .av_type = wanted->av_type,
        .mr_mode = choose_mr_mode(version, wanted->mr_mode),
        .mr_key_size = sizeof(uint64_t),
        .cq_data_size = sizeof(uint64_t),
        .cq_cnt = OBJECTS_MAX,
        .ep_cnt = OBJECTS_MAX,
        .tx_ctx_cnt = OBJECTS_MAX,
        .rx_ctx_cnt = OBJECTS_MAX,
        .max_ep_tx_ctx = 1,
        .max_ep_rx_ctx = 1,
        .cntr_cnt = OBJECTS_MAX,
        .mr_iov_limit = 1,
        .caps = DOMAIN_CAPS,
        .max_err_data = ERROR_TEXT_BYTES,
        .mr_cnt = REGIONS_MAX,
    };
}

static struct fi_info *describe(uint32_t version, const struct fi_info *hints)
{
    uint64_t caps = choose_caps(hints);
    struct fi_tx_attr tx = {.caps = caps & TX_CAPS,
                            .op_flags = hints->tx_attr ? hints->tx_attr->op_flags : 0,
                            .msg_order = FI_ORDER_SAS,
                            .inject_size = INJECT_BYTES,
                            .size = QUEUE_SIZE,
                            .iov_limit = IOV_LIMIT,
                            .rma_iov_limit = 1};
    struct fi_rx_attr rx = {.caps = caps & RX_CAPS,
                            .op_flags = hints->rx_attr ? hints->rx_attr->op_flags : 0,
                            .msg_order = FI_ORDER_SAS,
                            .size = QUEUE_SIZE,
                            .iov_limit = IOV_LIMIT};
    uint64_t tag_format = hints->ep_attr ? hints->ep_attr->mem_tag_format : 0;
    struct fi_ep_attr ep = {.type = FI_EP_RDM,
                            .protocol_version = PROTOCOL_VERSION,
                            .max_msg_size = MESSAGE_BYTES_MAX,
                            .mem_tag_format = tag_format ? tag_format : ANY_64_BIT_TAG,
                            .tx_ctx_cnt = 1,
                            .rx_ctx_cnt = 1};
    struct fi_domain_attr domain =
        describe_domain(version, hints->domain_attr ? hints->domain_attr : &(struct fi_domain_attr){0});
    struct fi_fabric_attr fabric = {.name = PROVIDER_NAME, .prov_version = provider.version};
    return fi_dupinfo(&(struct fi_info){.caps = caps,
                                        .dest_addr = hints->dest_addr,
                                        .dest_addrlen = hints->dest_addr ? hints->dest_addrlen : 0,
                                        .tx_attr = &tx,
                                        .rx_attr = &rx,
                                        .ep_attr = &ep,
                                        .domain_attr = &domain,
                                        .fabric_attr = &fabric});
}

/* Without a daemon the provider offers nothing, so that a program can fall back on another. */
static bool daemon_serves(void)
{
    gpurdma_client *client;
    if (fabric_failure(gpurdma_open(NULL, &client)) < 0)
        return false;
    gpurdma_close(client);
    return true;
}

int info_get(uint32_t version, const char *node, const char *service, uint64_t flags,
             const struct fi_info *hints, struct fi_info **info)
{
    const struct fi_info none = {0};
    if (!hints)
        hints = &none;
    const char *obstacle = (node || service) && !(flags & FI_SOURCE) ? "a destination by node and service"
                                                                     : info_obstacle(hints);
    if (obstacle) {
        FI_INFO(&provider, FI_LOG_CORE, "not offered: %s\n", obstacle);
        return -FI_ENODATA;
    }
    if (!daemon_serves())
        return -FI_ENODATA;
    *info = describe(version, hints);
    return *info ? 0 : -FI_ENOMEM;
}
