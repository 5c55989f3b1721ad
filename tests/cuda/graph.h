/* Stream capture. A graph is a list of the work that was submitted to one stream. */
#pragma once

#include "tests/cuda/stream.h"

/* Takes the work, if the stream is being captured. */
bool capture_takes(CUstream stream, struct work *work);
bool capture_is_ruined(CUstream stream);
/* For a call that cannot be captured on this stream. A refusal ruins the capture. */
CUresult capture_forbids(CUstream stream);
/* For the legacy stream, which would wait for the captured ones that are blocking. */
CUresult capture_forbids_legacy(CUcontext context);
/* For every call: refuses those that are unsafe beside a capture, unless the thread's mode is relaxed. */
CUresult capture_check_call(const char *function, size_t length);

CUresult cuStreamGetCaptureInfo_11030(CUstream hStream, CUstreamCaptureStatus *captureStatus_out,
                                      cuuint64_t *id_out, CUgraph *graph_out,
                                      const CUgraphNode **dependencies_out, size_t *numDependencies_out);
