/* Limits of the daemon that the library knows too, so that it can refuse at once. */
#pragma once

#define CLIENT_REGIONS_MAX (1U << 18) /* its own */
