gpurdmactl(1)

# NAME

gpurdmactl - watch, check and steer gpurdmad

# SYNOPSIS

*gpurdmactl* [*--socket* _PATH_] [*--json*] [_VERB_]

# DESCRIPTION

The daemon's socket is *--socket*, else *GPURDMA_SOCKET*, else _/run/gpurdma/gpurdma.sock_. gpurdmactl uses the admin
socket beside it if it may. Other users see only their own objects, and cannot steer. With *--json*, the result or the
error is one object on one line. *--help* lists each verb's options, and *--version* prints the version.

# WATCHING

*status*
	The daemon's state and counters. This is the default.

*top* [job|client|peer|rail|visitor]
	Live rates. On a terminal the keys j, c, p, r, v and a choose the view, and q quits.

*recent*
	The latest slow and failed requests.

*clients*, *regions*, *transfers*
	The programs that use the daemon, their memory, and their running requests.

*names*
	The names that programs have published, or wait for.

*tenants*
	Each tenant's use of its quotas.

*peers*, *rails*, *devices*, *topology*
	Other nodes, the ways to them, and this node's hardware.

*trace*
	The latest hops of staged copies, with their times.

*metrics*
	What Prometheus would be given.

# CHECKING

*doctor* [_HOST:PORT_]
	Check the node, the daemon and its peers, and say how to mend what is wrong.

*ping* _HOST:PORT_
	A round trip from this node's daemon to another.

*explain* _SRC_ _DST_
	The plan of a copy. A side is a token, shared, malloc, gpu:N or a file.

*bench* [_TOKEN_]
	Measure copies. The token's region is overwritten.

# STEERING

*reload*
	Read the settings again, and report what changed or what is wrong.

*log-level* [_LEVEL_]
	Show or set the level until the next reload.

*kick* _CLIENT_
	End a client's requests and connection for good.

*drain* _RAIL_, *undrain* _RAIL_
	Move the traffic off a rail, or let it back.

*calibrate* [_TOKEN_]
	Measure the planner's costs. The token's region is overwritten.

# FILES AND KEYS

*cp* _SRC_ _DST_
	Copy between files and tokens.

*keygen* _FILE_
	Write a new cluster key.

*rekey* add|use|drop _FILE_
	Take a key file through one step of a key's rotation.

# EXIT STATUS

0 on success, 1 on failure, and 2 for a mistake in the command line.

# SEE ALSO

*gpurdmad*(8), *gpurdmad.conf*(5)
