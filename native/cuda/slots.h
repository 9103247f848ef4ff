/* Device memory for streamed experts, and the uploads that fill it. native/stream decides what goes where. */
#ifndef NORIA_CUDA_SLOTS_H
#define NORIA_CUDA_SLOTS_H

#include "backend.h"
#include "kernels.h"

class Slots {
   public:
    Slots(const Card &card, const backend_setup &setup);

    size_t slot_bytes() const { return slot_bytes_; }
    void reserve(int32_t count);
    void pin(void *memory, size_t size);
    expert_ref upload(const noria_experts &op, const expert_ref &source, int32_t slot);
    bool uploaded(int32_t slot, bool wait) const;

    /* Points a streamed operation's gate, up and down at the first slot. */
    void locate(const noria_experts &op, Matrix (&matrices)[3]) const;
    /* These two go around the launches for up to Wave::MOST experts. */
    Wave begin_wave(Queue &queue, const expert_ref *experts, int count);
    void end_wave(Queue &queue);

   private:
    /* While one lane repacks, another keeps the link busy. */
    static constexpr int LANES = 3, WAVE_EVENTS = 64;

    struct Slot {
        Event filled;
        bool awaited = true;              /* the computing queue already follows `filled` */
        const Event *last_read = nullptr; /* may have been recorded again, for a later wave */
    };
    struct Lane {
        DeviceMemory untiled;
        Queue queue;
    };

    const Card &card_;
    const noria_program &program_;
    size_t slot_bytes_ = 0, n_uploads_ = 0, n_waves_ = 0;
    DeviceMemory memory_;
    std::vector<Owned<void *, cudaHostUnregister>> pinned_;
    std::vector<Slot> slots_;
    std::vector<Event> wave_events_;
    std::vector<Lane> lanes_;
};

#endif
