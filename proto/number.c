#include "proto/number.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

const char *parse_decimal(const char *text, double *value)
{
    char *end;
    *value = strtod(text, &end);
    return end != text && end == text + strspn(text, "0123456789.") ? end : NULL;
}

/* K, KB and KiB, in either case, are all 1,024 bytes. Returns 0 for an unknown unit. */
static uint64_t unit_bytes(const char *unit)
{
    static const char prefixes[] = "KMGT";
    if (!*unit || !strcasecmp(unit, "B"))
        return 1;
    const char *prefix = strchr(prefixes, toupper((unsigned char)*unit++));
    if (!prefix || (*unit && strcasecmp(unit, "B") != 0 && strcasecmp(unit, "iB") != 0))
        return 0;
    return KIB << 10 * (prefix - prefixes);
}

bool parse_size(const char *text, uint64_t least, uint64_t most, uint64_t *size)
{
    double number;
    const char *unit = parse_decimal(text, &number);
    uint64_t factor = unit ? unit_bytes(unit + strspn(unit, " \t")) : 0;
    number *= (double)factor;
    if (!factor || number < (double)least || number > (double)most)
        return false;
    *size = (uint64_t)number;
    return true;
}

void format_size(char *text, size_t size, double bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    size_t unit = 0;
    for (; bytes >= 1024 && unit + 1 < ARRAY_SIZE(units); unit++)
        bytes /= 1024;
    snprintf(text, size, "%.4g %s", bytes, units[unit]);
}
