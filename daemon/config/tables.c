/* Every area's settings, in the order of --help and of a reload's hooks. */
#include "daemon/config/settings.h"
#include "daemon/rails/settings.h"

extern const struct setting_table general_settings, exporter_settings;
extern const struct setting_table agent_settings, tenant_settings;

const struct setting_table *const setting_tables[] = {
    &general_settings, &rail_settings, &exporter_settings, &agent_settings, &tenant_settings,
};
const size_t setting_table_count = ARRAY_SIZE(setting_tables);
