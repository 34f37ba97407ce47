// The child of a fork has none of OpenMP's threads, and would wait for them for ever. Packing
// weights starts them where the original model would not. So they end before a fork, and the next
// parallel work starts them again.
#ifdef _OPENMP
#include <omp.h>
#include <pthread.h>

namespace recfuse::cpu {
namespace {

[[maybe_unused]] const int kEndsThreadsBeforeFork =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

}  // namespace
}  // namespace recfuse::cpu
#endif
