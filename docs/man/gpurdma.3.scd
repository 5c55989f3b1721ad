gpurdma(3)

# NAME

gpurdma - overview of the client library of gpurdmad

# SYNOPSIS

```
#include <gpurdma.h>

cc program.c $(pkg-config --cflags --libs gpurdma)
```

# DESCRIPTION

A _region_ is bytes somewhere: GPU memory, host memory or a file, on this node or another. A _copy_ moves bytes between
two regions. The node's daemon does the work, so a program needs no RDMA device and no locked memory.

*gpurdma_open*, *gpurdma_close*
	Connect to the daemon. A client is safe to use from many threads, and lives through the daemon's restarts.
	It does not survive *fork*(2).

*gpurdma_alloc*, *gpurdma_register*, *gpurdma_register_file*, *gpurdma_release*
	Make and end regions.

*gpurdma_share*, *gpurdma_revoke*, *gpurdma_attach*
	A token is a printable string with which any process in the cluster reaches a region.

*gpurdma_copy*, *gpurdma_copy_pages*, *gpurdma_copy_layout*, *gpurdma_fan_out*
	Begin a copy. Copies are asynchronous, are not ordered, and do not wait for CUDA streams.

*gpurdma_wait*, *gpurdma_queue_poll*, *gpurdma_cancel*
	Every accepted request ends exactly once. Success means that the bytes are in place.

The headers are the reference: _gpurdma.h_ for these calls, and those in _gpurdma/_ for messages, names, groups, CUDA
streams and device queues.

# RETURN VALUE

Calls return 0 or a negative errno, and leave their outputs untouched on failure. *gpurdma_last_error* then names the
cause and the remedy.

# ENVIRONMENT

*GPURDMA_SOCKET*
	The daemon's socket, if not _/run/gpurdma/gpurdma.sock_.

*GPURDMA_NAMESPACE*
	The namespace of the client's names and groups.

*GPURDMA_ROOT*
	The HOST:PORT of rank 0's daemon, for *gpurdma_group_join_env*.

# EXAMPLE

Without error handling, this fetches a region that another process has shared:

```
gpurdma_client *client;
gpurdma_region *near, *far;
gpurdma_request request;
void *bytes;

gpurdma_open(NULL, &client);
gpurdma_alloc(client, GPURDMA_HOST, size, &bytes, &near);
gpurdma_attach(client, token, &far);
gpurdma_copy(near, 0, far, 0, size, NULL, &request);
gpurdma_wait(client, request, -1);
```

# SEE ALSO

*gpurdmad*(8), *gpurdmactl*(1)
