/* Device and pinned memory, and copies between them. */
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <memory>
#include <vector>

#include "device.h"

using namespace emulation;

guarded_memory::guarded_memory(size_t size, size_t alignment) : size(size) {
    size_t page = getpagesize(), usable = (size + page - 1) / page * page;
    mapped_bytes = usable + 2 * page;
    mapping = (uint8_t *)mmap(nullptr, mapped_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED || mprotect(mapping + page, usable, PROT_READ | PROT_WRITE))
        fault("the host has no room for %zu bytes", size);
    memset(mapping + page, POISON, usable);
    data = mapping + page + (usable - size) / alignment * alignment;
}

guarded_memory::~guarded_memory() {
    if (!is_poison(mapping + getpagesize(), data) || !is_poison(data + size, mapping + mapped_bytes - getpagesize()))
        fault("something wrote just outside an allocation of %zu bytes", size);
    munmap(mapping, mapped_bytes);
}

namespace {

enum class place { pageable, pinned, device };

struct region {
    place where;
    size_t size;
    std::unique_ptr<guarded_memory> owned; /* empty for registered memory */
};

std::map<uintptr_t, region> regions;
size_t device_bytes_used, device_allocations;

size_t device_bytes() { return setting("NORIA_EMULATED_MEMORY", size_t(8) << 30); }
size_t device_bytes_free() { return device_bytes() - std::min(device_bytes(), device_bytes_used); }

/* The last region that overlaps the range, if any does. */
auto overlapping(const void *memory, size_t size) {
    auto found = regions.lower_bound((uintptr_t)memory + size);
    if (found == regions.begin()) return regions.end();
    --found;
    return found->first + found->second.size > (uintptr_t)memory ? found : regions.end();
}

place place_of(const void *memory, size_t size) {
    auto found = overlapping(memory, size);
    if (found == regions.end()) return place::pageable;
    if ((uintptr_t)memory < found->first || (uintptr_t)memory + size > found->first + found->second.size)
        fault("a range of %zu bytes crosses the edge of an allocation of %zu", size, found->second.size);
    return found->second.where;
}

void *allocate(place where, size_t size) {
    forbid_during_capture("allocating");
    if (!size) return nullptr;
    auto owned = std::make_unique<guarded_memory>(size, where == place::device ? 256 : getpagesize());
    void *memory = owned->data;
    regions[(uintptr_t)memory] = {where, size, std::move(owned)};
    return memory;
}

cudaError_t release(void *memory, place where, bool owned) {
    auto lock = lock_device();
    if (!memory) return cudaSuccess;
    auto found = regions.find((uintptr_t)memory);
    if (found == regions.end() || found->second.where != where || bool(found->second.owned) != owned)
        fault("%p was not allocated by the call that matches this release", memory);
    cudaDeviceSynchronize();
    if (where == place::device) device_bytes_used -= found->second.size, device_allocations--;
    regions.erase(found);
    return cudaSuccess;
}

}  // namespace

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    auto lock = lock_device();
    *free_bytes = device_bytes_free(), *total_bytes = device_bytes();
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t size) {
    auto lock = lock_device();
    if (size > device_bytes_free() || device_allocations >= setting("NORIA_EMULATED_ALLOCATIONS", SIZE_MAX))
        return report(cudaErrorMemoryAllocation);
    device_bytes_used += size, device_allocations += size != 0;
    *memory = allocate(place::device, size);
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **memory, size_t size) {
    auto lock = lock_device();
    *memory = allocate(place::pinned, size);
    return cudaSuccess;
}

cudaError_t cudaHostRegister(void *memory, size_t size, unsigned) {
    auto lock = lock_device();
    if (!memory || !size) return report(cudaErrorInvalidValue);
    if (setting("NORIA_EMULATED_REFUSE_PINNING", 0)) return report(cudaErrorMemoryAllocation);
    if (overlapping(memory, size) != regions.end()) return report(cudaErrorHostMemoryAlreadyRegistered);
    regions[(uintptr_t)memory] = {place::pinned, size, nullptr};
    return cudaSuccess;
}

cudaError_t cudaFree(void *memory) { return release(memory, place::device, true); }
cudaError_t cudaFreeHost(void *memory) { return release(memory, place::pinned, true); }
cudaError_t cudaHostUnregister(void *memory) { return release(memory, place::pinned, false); }

cudaError_t cudaMemcpyAsync(void *destination, const void *source, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    auto lock = lock_device();
    if (!size) return cudaSuccess;
    place to = place_of(destination, size), from = place_of(source, size);
    if ((to == place::device) != (kind != cudaMemcpyDeviceToHost) ||
        (from == place::device) != (kind != cudaMemcpyHostToDevice))
        fault("a copy of %zu bytes does not go in the direction that it names", size);
    if (to == place::pageable || from == place::pageable) forbid_during_capture("copying pageable memory");

    if (from == place::pageable) { /* The driver stages these before it returns. */
        std::vector<char> staged((const char *)source, (const char *)source + size);
        queue_work(stream, {[=, staged = std::move(staged)] { memcpy(destination, staged.data(), size); }});
    } else {
        queue_work(stream, {[=] { memcpy(destination, source, size); }});
    }
    return to == place::pageable ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t size, cudaStream_t stream) {
    auto lock = lock_device();
    if (size && place_of(memory, size) != place::device) fault("a memset of memory that is not the device's");
    queue_work(stream, {[=] { memset(memory, value, size); }});
    return cudaSuccess;
}
