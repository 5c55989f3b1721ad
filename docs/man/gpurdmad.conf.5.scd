gpurdmad.conf(5)

# NAME

gpurdmad.conf - the settings of gpurdmad

# DESCRIPTION

The file has lines of _key_ = _value_ under section headings. Keys before any heading belong to [daemon]. If a key is
given twice, the later one holds. Comments begin with # or ; and may follow a value after a space. A value may be
quoted. Letter case does not matter in keys, units and choices.

Sizes
	4096, 64M, 64 MiB or 1.5g. Every unit is a power of 1024.

Times
	250ms, 5 s or 2 min. Without a unit, milliseconds, and a warning says so.

Rates
	500M or 500 MiB/s in bytes, as sizes are; 10 Gbit/s, 10 Gb/s or 10Gbps in bits, in powers of 1000.

Switches
	yes, true, on or 1; no, false, off or 0.

Lists
	Items apart by commas or spaces.

*gpurdmad --check-config* finds mistakes. *gpurdmactl reload* takes all of the changes or none, and drops no client.

@SETTINGS@

# SEE ALSO

*gpurdmad*(8), *gpurdmactl*(1)
