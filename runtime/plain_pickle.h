// torch's C++ unpickler reads only what TorchScript writes. Python writes more.
#pragma once

#include <string>
#include <string_view>

namespace recfuse {

// The same value in the opcodes that it can read: each long integer in 8 bytes, any dict as a dict,
// and a named tuple as a tuple. Raises Error, naming the class, for a value with no such form.
std::string plainPickle(std::string_view pickle);

}  // namespace recfuse
