#include <stdio.h>
#include <stdlib.h>

#include "daemon/planner/explain.h"
#include "proto/number.h"

#define LABEL "%-13s"

static const char *text_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static double number_at(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

static void print_size(FILE *out, const char *before, const json_t *object, const char *key)
{
    char text[32];
    format_size(text, sizeof(text), number_at(object, key));
    fprintf(out, "%s%s", before, text);
}

static void print_words(FILE *out, const json_t *words, const char *separator)
{
    for (size_t i = 0; i < json_array_size(words); i++)
        fprintf(out, "%s%s", i ? separator : "", json_string_value(json_array_get(words, i)));
}

static void print_side(FILE *out, const json_t *explanation, const char *role)
{
    const json_t *side = json_object_get(explanation, role);
    fprintf(out, LABEL "%s on %s (", role, text_at(side, "memory"),
            json_is_true(json_object_get(side, "remote")) ? "a peer" : "this node");
    print_words(out, json_object_get(side, "ways"), ", ");
    if (number_at(side, "piece_bytes") < number_at(explanation, "bytes"))
        print_size(out, "), in pieces of ", side, "piece_bytes");
    else
        fputs("), contiguous", out);
    fputc('\n', out);
    if (*text_at(side, "why"))
        fprintf(out, LABEL "%s\n", "", text_at(side, "why"));
}

static void print_path(FILE *out, const json_t *plan)
{
    print_words(out, json_object_get(plan, "path"), " -> ");
    if (*text_at(plan, "source_packed_by"))
        fprintf(out, ", source packed by %s", text_at(plan, "source_packed_by"));
    if (*text_at(plan, "destination_packed_by"))
        fprintf(out, ", destination unpacked by %s", text_at(plan, "destination_packed_by"));
}

static void print_estimate(FILE *out, const json_t *plan)
{
    double us = number_at(plan, "estimated_us");
    fprintf(out, "%.1f %s, %.0f MiB/s", us < 1e4 ? us : us / 1e3, us < 1e4 ? "us" : "ms",
            number_at(plan, "estimated_mib_per_s"));
}

static void print_plan(FILE *out, const json_t *plan)
{
    fprintf(out, LABEL, "path");
    print_path(out, plan);
    const json_t *hops = json_object_get(plan, "hops");
    for (size_t i = 0; i < json_array_size(hops); i++) {
        const json_t *hop = json_array_get(hops, i);
        fprintf(out, "\n  %-11s%s to %s%s, %.1f us a chunk", text_at(hop, "channel"), text_at(hop, "from"),
                text_at(hop, "to"), json_is_true(json_object_get(hop, "on_peer")) ? " on the peer" : "",
                number_at(hop, "chunk_us"));
    }
    const json_t *rails = json_object_get(plan, "rails");
    for (size_t i = 0; i < json_array_size(rails); i++)
        fprintf(out, "\n" LABEL "%s (%s)", i ? "" : "rails", text_at(json_array_get(rails, i), "name"),
                text_at(json_array_get(rails, i), "distance"));
    fprintf(out, "\n" LABEL, "chunks");
    print_size(out, "at most ", plan, "chunk_bytes");
    fprintf(out, ", %.0f in flight\n" LABEL, number_at(plan, "chunks_in_flight"), "estimate");
    print_estimate(out, plan);
    fprintf(out, "\n" LABEL "%s\n" LABEL "%s\n", "bottleneck", text_at(plan, "bottleneck"), "costs",
            text_at(plan, "costs"));
}

static void print_explanation(FILE *out, const json_t *explanation)
{
    fprintf(out, LABEL, "copy");
    print_size(out, "", explanation, "bytes");
    if (number_at(explanation, "copy_bytes") > number_at(explanation, "bytes"))
        print_size(out, " of ", explanation, "copy_bytes");
    fputc('\n', out);
    print_side(out, explanation, "source");
    print_side(out, explanation, "destination");
    if (json_is_object(json_object_get(explanation, "plan")))
        print_plan(out, json_object_get(explanation, "plan"));

    const json_t *reasons = json_object_get(explanation, "reasons");
    for (size_t i = 0; i < json_array_size(reasons); i++)
        fprintf(out, LABEL "%s\n", i ? "" : "reasons", json_string_value(json_array_get(reasons, i)));
    const json_t *alternatives = json_object_get(explanation, "alternatives");
    for (size_t i = 0; i < json_array_size(alternatives); i++) {
        fprintf(out, LABEL, i ? "" : "not chosen");
        print_path(out, json_array_get(alternatives, i));
        fputs(": ", out);
        print_estimate(out, json_array_get(alternatives, i));
        fputc('\n', out);
    }
}

char *explanation_text(const json_t *explanation)
{
    char *text = NULL;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    if (!out)
        return NULL;
    print_explanation(out, explanation);
    if (fclose(out) == 0)
        return text;
    free(text);
    return NULL;
}
