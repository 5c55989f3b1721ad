#include "tests/system/mock_peer.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <pthread.h>

#include "tests/support/support.h"

static void close_socket(void *object)
{
    close(*(int *)object);
}

static int new_socket(void)
{
    int *fd = scoped_alloc(sizeof(*fd));
    *fd = must_sys(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    cleanup_add(close_socket, fd);
    return *fd;
}

static struct sockaddr_in loopback(uint16_t port)
{
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

static const char *bind_any_port(int fd)
{
    struct sockaddr_in address = loopback(0);
    socklen_t size = sizeof(address);
    must_sys(bind(fd, (struct sockaddr *)&address, size));
    must_sys(getsockname(fd, (struct sockaddr *)&address, &size));
    return scoped_text("127.0.0.1:%u", ntohs(address.sin_port));
}

const char *closed_port(void)
{
    return bind_any_port(new_socket());
}

const char *silent_port(void)
{
    int fd = new_socket();
    const char *address = bind_any_port(fd);
    must_sys(listen(fd, SOMAXCONN));
    return address;
}

struct canned {
    int fd;
    const void *answer;
    size_t size;
    SSL_CTX *tls; /* if not NULL, a handshake follows the answer */
    pthread_t thread;
};

static void shake_hands(SSL_CTX *tls, int fd)
{
    SSL *ssl = SSL_new(tls);
    require(ssl && SSL_set_fd(ssl, fd));
    char byte;
    require(SSL_accept(ssl) != 1 || SSL_read(ssl, &byte, 1) <= 0);
    SSL_free(ssl);
}

static void *serve_canned(void *argument)
{
    const struct canned *canned = argument;
    struct preamble preamble;
    for (int fd; (fd = accept4(canned->fd, NULL, NULL, SOCK_CLOEXEC)) >= 0; close(fd)) {
        if (recv(fd, &preamble, sizeof(preamble), MSG_WAITALL) > 0)
            send(fd, canned->answer, canned->size, MSG_NOSIGNAL);
        if (canned->tls)
            shake_hands(canned->tls, fd);
    }
    return NULL;
}

static void stop_canned(void *object)
{
    struct canned *canned = object;
    shutdown(canned->fd, SHUT_RDWR);
    pthread_join(canned->thread, NULL);
    SSL_CTX_free(canned->tls);
}

static const char *start_canned(const void *answer, size_t size, SSL_CTX *tls)
{
    struct canned *canned = scoped_alloc(sizeof(*canned));
    canned->answer = memcpy(scoped_alloc(size), answer, size);
    canned->size = size;
    canned->tls = tls;
    canned->fd = new_socket();
    const char *address = bind_any_port(canned->fd);
    must_sys(listen(canned->fd, SOMAXCONN));
    require(pthread_create(&canned->thread, NULL, serve_canned, canned) == 0);
    cleanup_add(stop_canned, canned);
    return address;
}

const char *canned_port(const void *answer, size_t size)
{
    return start_canned(answer, size, NULL);
}

const char *certified_port(void)
{
    SSL_CTX *tls = SSL_CTX_new(TLS_server_method());
    EVP_PKEY *key = EVP_PKEY_Q_keygen(NULL, NULL, "ED25519");
    X509 *certificate = X509_new();
    require(tls && key && certificate && X509_set_pubkey(certificate, key));
    require(X509_gmtime_adj(X509_getm_notBefore(certificate), 0) &&
            X509_gmtime_adj(X509_getm_notAfter(certificate), 3600));
    require(X509_sign(certificate, key, NULL) && SSL_CTX_use_cert_and_key(tls, certificate, key, NULL, 1));
    SSL_CTX_set_num_tickets(tls, 0);
    X509_free(certificate);
    EVP_PKEY_free(key);
    struct preamble preamble = preamble_make(PURPOSE_CONTROL);
    return start_canned(&preamble, sizeof(preamble), tls);
}

int visit(const struct daemon *daemon, const void *bytes, size_t size)
{
    int fd = new_socket();
    struct timeval patience = {.tv_sec = PATIENCE_MS / 1000};
    must_sys(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)));
    must_sys(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    struct sockaddr_in address = loopback(strtoul(strrchr(daemon->address, ':') + 1, NULL, 10));
    must_sys(connect(fd, (struct sockaddr *)&address, sizeof(address)));
    /* The daemon may have hung up already. */
    send(fd, bytes, size, MSG_NOSIGNAL);
    return fd;
}

size_t bytes_until_closed(int fd)
{
    uint64_t began = clock_now();
    size_t total = 0;
    char bytes[4096];
    ssize_t count;
    while ((count = recv(fd, bytes, sizeof(bytes), 0)) > 0 && ms_since(began) < PATIENCE_MS)
        total += count;
    require(count == 0 || (count < 0 && errno == ECONNRESET));
    return total;
}

static void free_mock(void *object)
{
    struct mock_peer *mock = object;
    SSL_free(mock->ssl);
    keys_close(&mock->keys);
}

struct mock_peer *mock_dial(const struct daemon *daemon)
{
    struct mock_peer *mock = cleanup_add(free_mock, scoped_alloc(sizeof(*mock)));
    struct failure failure;
    require(keys_open(&mock->keys, daemon->options.key_file, &failure) == 0);
    struct preamble preamble = preamble_make(PURPOSE_CONTROL);
    mock->fd = visit(daemon, &preamble, sizeof(preamble));
    require(recv(mock->fd, &preamble, sizeof(preamble), MSG_WAITALL) == sizeof(preamble));
    mock->ssl = SSL_new(mock->keys.tls);
    require(mock->ssl && SSL_set_fd(mock->ssl, mock->fd) && SSL_connect(mock->ssl) == 1);
    require(keys_export(mock->ssl, &mock->secret));
    return mock;
}

void mock_write(struct mock_peer *mock, const void *bytes, size_t size)
{
    require(SSL_write(mock->ssl, bytes, size) == (int)size);
}

static void mock_read(struct mock_peer *mock, void *bytes, size_t size)
{
    for (size_t done = 0, count; done < size; done += count)
        require(SSL_read_ex(mock->ssl, (char *)bytes + done, size - done, &count));
}

void mock_send(struct mock_peer *mock, const Peer__Message *message)
{
    uint32_t size = peer__message__get_packed_size(message);
    uint8_t *bytes = scoped_alloc(sizeof(size) + size);
    memcpy(bytes, &size, sizeof(size));
    mock_write(mock, bytes, sizeof(size) + peer__message__pack(message, bytes + sizeof(size)));
}

static void free_message(void *message)
{
    peer__message__free_unpacked(message, NULL);
}

const Peer__Message *mock_await(struct mock_peer *mock, Peer__Message__BodyCase kind)
{
    for (uint64_t began = clock_now(); ms_since(began) < PATIENCE_MS;) {
        uint32_t size;
        mock_read(mock, &size, sizeof(size));
        uint8_t *bytes = scoped_alloc(size);
        mock_read(mock, bytes, size);
        Peer__Message *message = peer__message__unpack(NULL, size, bytes);
        require(message);
        cleanup_add(free_message, message);
        if (message->body_case == kind)
            return message;
    }
    fail_because("no message of kind %d came", kind);
}

Peer__Hello mock_hello(struct node_id *wanted)
{
    static struct node_id id = {"a mock peer"};
    Peer__Hello hello = PEER__HELLO__INIT;
    hello.oldest_version = WIRE_VERSION_OLDEST;
    hello.newest_version = WIRE_VERSION;
    hello.node = (ProtobufCBinaryData){sizeof(id.bytes), id.bytes};
    hello.wanted = (ProtobufCBinaryData){sizeof(wanted->bytes), wanted->bytes};
    hello.address = (char *)silent_port();
    hello.incarnation = hello.serial = 1;
    return hello;
}

const Peer__Hello *mock_greet(struct mock_peer *mock, Peer__Hello *hello)
{
    Peer__Message message = PEER__MESSAGE__INIT;
    message.body_case = PEER__MESSAGE__BODY_HELLO;
    message.hello = hello;
    mock_send(mock, &message);
    return mock_await(mock, PEER__MESSAGE__BODY_HELLO)->hello;
}

struct data_opening mock_opening(const struct mock_peer *mock, uint64_t serial, unsigned priority)
{
    struct ticket ticket = {.session = mock->secret.id,
                            .serial = serial,
                            .version = WIRE_VERSION,
                            .channel = CHANNEL_TCP,
                            .priority = priority};
    uint8_t mac[KEY_BYTES];
    require(keys_mac(mock->secret.key, &ticket, offsetof(struct ticket, mac), mac));
    memcpy(ticket.mac, mac, sizeof(ticket.mac));
    return (struct data_opening){preamble_make(PURPOSE_DATA), ticket};
}
