gpurdmad(8)

# NAME

gpurdmad - move GPU memory, host memory and files for the programs of a node

# SYNOPSIS

*gpurdmad* [*--config* _FILE_] [*--socket* _PATH_] [*--listen* _HOST:PORT_ *--key-file* _FILE_] [*--*_KEY_ _VALUE_]...

*gpurdmad --check-config* [_FILE_]

# DESCRIPTION

One gpurdmad on each node owns the RDMA devices and the connections to other nodes. Programs hand it their buffers
through *gpurdma*(3). It stays in the foreground, runs as any user, and needs no configuration file. Without
*--listen* it serves its own node only.

# OPTIONS

*--config* _FILE_
	Read settings from the file. See *gpurdmad.conf*(5).

*--*_KEY_ _VALUE_
	Any key of that file's section [daemon]. It overrides the file, also at a reload.

*--check-config* [_FILE_]
	Check the settings and the key file that they name, and exit. Alone, it checks
	_/etc/gpurdma/gpurdmad.conf_.

*--help*, *--version*
	List the settings with their defaults, or print the version.

# SIGNALS

*SIGHUP*
	Reload the settings.

*SIGTERM*
	Stop for a restart. Clients and peers wait for the next daemon, and no request fails.

*SIGINT*
	Stop for good. Unfinished requests fail at once.

# SYSTEMD

The first client of _gpurdmad.socket_ starts _gpurdmad.service_. Members of the group *gpurdma* may be clients.
*systemctl restart gpurdmad* fails no request, and *systemctl stop gpurdmad.socket* stops it for good.

# FILES

_/run/gpurdma/gpurdma.sock_
	Where clients connect, unless *GPURDMA_SOCKET* or the settings name another path.

_/run/gpurdma/gpurdma.sock.admin_
	Where operators connect.

# EXIT STATUS

0 after an orderly stop, 2 for a mistake in the settings, and 1 for any other failure.

# SEE ALSO

*gpurdmad.conf*(5), *gpurdmactl*(1), *gpurdma*(3)
