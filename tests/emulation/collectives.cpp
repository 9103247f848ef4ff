/* A mock of NCCL and RCCL for emulated GPUs. Each message is a file in the folder that the id names.
 * NORIA_MOCK_NCCL_FOLDER gives that folder, and NORIA_MOCK_NCCL_REFUSE makes joining fail. */
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <iterator>
#include <string>
#include <vector>

#include "device.h"

using emulation::fault;

struct mock_id {
    char path[128];
};

struct mock_communicator {
    std::string prefix;
    int own, count;
    std::vector<int> sent, received; /* per peer */

    std::string path(int from, int to, int number) const {
        return prefix + "-" + std::to_string(from) + "-" + std::to_string(to) + "-" + std::to_string(number);
    }
};

namespace {

enum { SUCCESS = 0, INVALID_USAGE = 5, INT8 = 0 };

bool in_group;
std::vector<std::function<void()>> receives; /* they wait until the group has sent everything */

void check_call(int type, int peer, const mock_communicator *c) {
    if (type != INT8 || peer < 0 || peer >= c->count) fault("a collective names type %d and rank %d", type, peer);
    if (!in_group) fault("a send or a receive outside a group would wait for ever");
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char *ncclGetErrorString(int) { return "invalid usage"; }

int ncclGetUniqueId(mock_id *id) {
    static int number;
    snprintf(id->path, sizeof id->path, "%d.%d", (int)getpid(), number++);
    return SUCCESS;
}

int ncclCommInitRank(mock_communicator **out, int count, mock_id id, int rank) {
    if (getenv("NORIA_MOCK_NCCL_REFUSE")) return INVALID_USAGE;
    std::vector<int> zeros(count);
    *out =
        new mock_communicator{std::string(getenv("NORIA_MOCK_NCCL_FOLDER")) + "/" + id.path, rank, count, zeros, zeros};
    return SUCCESS;
}

int ncclCommAbort(mock_communicator *c) {
    delete c;
    return SUCCESS;
}

int ncclGroupStart() {
    in_group = true;
    return SUCCESS;
}

int ncclGroupEnd() {
    for (auto &receive : receives) receive();
    receives.clear();
    in_group = false;
    return SUCCESS;
}

int ncclSend(const void *data, size_t size, int type, int peer, mock_communicator *c, cudaStream_t stream) {
    check_call(type, peer, c);
    std::vector<char> bytes(size);
    cudaMemcpyAsync(bytes.data(), data, size, cudaMemcpyDeviceToHost, stream);
    std::string path = c->path(c->own, peer, c->sent[peer]++), partial = path + ".partial";
    std::ofstream(partial, std::ios::binary).write(bytes.data(), (std::streamsize)size);
    rename(partial.c_str(), path.c_str());
    return SUCCESS;
}

int ncclRecv(void *data, size_t size, int type, int peer, mock_communicator *c, cudaStream_t stream) {
    check_call(type, peer, c);
    receives.push_back([=, path = c->path(peer, c->own, c->received[peer]++)] {
        while (access(path.c_str(), F_OK)) usleep(500);
        std::ifstream file(path, std::ios::binary);
        std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
        if (bytes.size() != size) fault("rank %d sent %zu bytes to a receive of %zu", peer, bytes.size(), size);
        cudaMemcpyAsync(data, bytes.data(), size, cudaMemcpyHostToDevice, stream);
    });
    return SUCCESS;
}

int ncclAllGather(const void *own, void *all, size_t size, int type, mock_communicator *c, cudaStream_t stream) {
    ncclGroupStart();
    for (int peer = 0; peer < c->count; peer++) {
        ncclSend(own, size, type, peer, c, stream);
        ncclRecv((char *)all + peer * size, size, type, peer, c, stream);
    }
    return ncclGroupEnd();
}
}
#pragma GCC visibility pop
