#pragma once

// The libraries hide every symbol that does not carry this mark.
#define RECFUSE_API __attribute__((visibility("default")))
