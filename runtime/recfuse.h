// The public API of librecfuse_rewrite.so. Serving a rewritten model needs no header.
#pragma once

#include "passes/optimize.h"
#include "runtime/model_file.h"
#include "runtime/predictor.h"
#include "runtime/requests.h"
#include "runtime/tables.h"
