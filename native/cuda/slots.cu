#include <array>

#include "slots.h"

namespace {

/* The host's cache pads each matrix to the disk's blocks. Copying the padding costs less than another copy. */
constexpr size_t LONGEST_GAP = 3 * STAGING_ALIGNMENT;

std::array<const noria_weight *, 3> stacks_of(const noria_program &p, const noria_experts &op) {
    return {&p.weights[op.gate], &p.weights[op.up], &p.weights[op.down]};
}

size_t slot_share(const noria_weight &w) { return aligned(tiled_bytes(w.type, w.columns, w.rows)); }

}  // namespace

Slots::Slots(const Card &card, const backend_setup &setup) : card_(card), program_(*setup.program) {
    for (const noria_op *op = program_.ops; op < program_.ops + program_.n_ops; op++) {
        if (op->place != NORIA_ON_GPU || op->kind != NORIA_OP_EXPERTS || !setup.streamed[op->experts.gate]) continue;
        size_t bytes = 0;
        for (const noria_weight *w : stacks_of(program_, op->experts)) bytes += slot_share(*w);
        slot_bytes_ = std::max(slot_bytes_, bytes);
    }
}

void Slots::reserve(int32_t count) {
    memory_ = device_memory(count * slot_bytes_, "cached experts");
    slots_.resize(count);
    for (int i = 0; i < WAVE_EVENTS; i++) wave_events_.push_back(new_event());
    for (int i = 0; i < LANES; i++)
        lanes_.push_back({device_memory(slot_bytes_ + 2 * LONGEST_GAP, "buffers for uploads"), Queue(card_)});
}

void Slots::pin(void *memory, size_t size) {
    check(cudaHostRegister(memory, size, cudaHostRegisterDefault));
    pinned_.emplace_back(memory);
}

expert_ref Slots::upload(const noria_experts &op, const expert_ref &source, int32_t index) {
    Lane &lane = lanes_[n_uploads_++ % LANES];
    const uint8_t *sources[] = {(const uint8_t *)source.gate, (const uint8_t *)source.up, (const uint8_t *)source.down};
    auto stacks = stacks_of(program_, op);
    Repack matrices[3];
    uint8_t *tiles = memory_.get() + index * slot_bytes_, *untiled = lane.untiled.get();
    for (int i = 0, first = 0; i < 3; i++) {
        const noria_weight &w = *stacks[i];
        matrices[i] = {untiled + (sources[i] - sources[first]), tiles, (int)w.type, w.columns, w.rows};
        tiles += slot_share(w);
        const uint8_t *end = sources[i] + matrix_bytes(&w);
        if (i < 2 && (uintptr_t)sources[i + 1] - (uintptr_t)end <= LONGEST_GAP) continue;
        lane.queue.to_device(untiled, sources[first], end - sources[first]);
        untiled += end - sources[first], first = i + 1;
    }

    Slot &slot = slots_[index];
    if (slot.last_read) lane.queue.follow(*slot.last_read);
    if (!slot.awaited) lane.queue.follow(slot.filled); /* a guess that no wave read */
    if (!slot.filled) slot.filled = new_event();
    repack(lane.queue, matrices, 3);
    lane.queue.record(slot.filled);
    slot.awaited = false, slot.last_read = nullptr;
    return {source.index, matrices[0].tiles, matrices[1].tiles, matrices[2].tiles, false};
}

bool Slots::uploaded(int32_t slot, bool wait) const {
    cudaEvent_t filled = slots_[slot].filled.get();
    cudaError_t status = wait ? cudaEventSynchronize(filled) : cudaEventQuery(filled);
    if (status == cudaErrorNotReady) return false;
    check(status);
    return true;
}

void Slots::locate(const noria_experts &op, Matrix (&matrices)[3]) const {
    const uint8_t *tiles = memory_.get();
    auto stacks = stacks_of(program_, op);
    for (int i = 0; i < 3; i++) {
        matrices[i].data = tiles, matrices[i].stride = slot_bytes_;
        tiles += slot_share(*stacks[i]);
    }
}

Wave Slots::begin_wave(Queue &queue, const expert_ref *experts, int count) {
    Wave wave = {count, {}, {}};
    for (int i = 0; i < count; i++) {
        wave.experts[i] = experts[i].index;
        wave.places[i] = ((const uint8_t *)experts[i].gate - memory_.get()) / slot_bytes_;
        Slot &slot = slots_[wave.places[i]];
        if (!slot.awaited) queue.follow(slot.filled);
        slot.awaited = true;
        slot.last_read = &wave_events_[n_waves_ % WAVE_EVENTS];
    }
    return wave;
}

void Slots::end_wave(Queue &queue) { queue.record(wave_events_[n_waves_++ % WAVE_EVENTS]); }
