// Owning pointers for aclnn's handles, and the few helpers that both examples need.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "acl/acl.h"
#include "aclnn/acl_meta.h"

inline void check(int status) {
    if (status != ACL_SUCCESS) throw std::runtime_error(std::to_string(status) + ": " + aclGetRecentErrMsg());
}

template <auto release>
struct Release {
    template <typename T>
    void operator()(T* handle) const { release(handle); }
};

using Memory = std::unique_ptr<void, Release<aclrtFree>>;
using Stream = std::unique_ptr<void, Release<aclrtDestroyStream>>;
using Descriptor = std::unique_ptr<aclTensor, Release<aclDestroyTensor>>;
using Executor = std::unique_ptr<aclOpExecutor, Release<aclDestroyAclOpExecutor>>;

// From aclInit to aclFinalize, on device 0.
struct Session {
    Stream stream;

    Session() {
        check(aclInit(nullptr));
        check(aclrtSetDevice(0));
        aclrtStream made = nullptr;
        check(aclrtCreateStream(&made));
        stream.reset(made);
    }
    ~Session() {
        stream.reset();
        aclrtResetDevice(0);
        aclFinalize();
    }
};

inline Memory allocate(size_t bytes) {
    void* address = nullptr;
    if (bytes) check(aclrtMalloc(&address, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
    return Memory(address);
}

// A contiguous tensor on the device, with its memory.
struct Tensor {
    size_t bytes;
    Memory memory;
    Descriptor descriptor;

    Tensor(const std::vector<int64_t>& shape, aclDataType type, size_t element_bytes) : bytes(element_bytes) {
        for (int64_t size : shape) bytes *= size;
        memory = allocate(bytes);
        descriptor.reset(aclCreateTensor(shape.data(), shape.size(), type, nullptr, 0, ACL_FORMAT_ND, shape.data(),
                                         shape.size(), memory.get()));
        if (!descriptor) throw std::runtime_error(aclGetRecentErrMsg());
    }

    operator aclTensor*() const { return descriptor.get(); }

    void print(const char* name) const {
        std::vector<uint8_t> host(bytes);
        check(aclrtMemcpy(host.data(), bytes, memory.get(), bytes, ACL_MEMCPY_DEVICE_TO_HOST));
        std::printf("%s ", name);
        for (uint8_t byte : host) std::printf("%02x", byte);
        std::printf("\n");
    }
};

// A float32 or bfloat16 tensor whose element i is ((i * step) % 127 - 63) * unit. With a unit that is a power of two,
// bfloat16 holds that exactly, in the upper half of its float32.
inline Tensor sawtooth(const std::vector<int64_t>& shape, aclDataType type, int step, float unit) {
    size_t size = type == ACL_FLOAT ? 4 : 2;
    Tensor tensor(shape, type, size);
    std::vector<char> host(tensor.bytes);
    for (size_t i = 0; i < host.size() / size; ++i) {
        float value = (static_cast<int>(i * step % 127) - 63) * unit;
        std::memcpy(&host[i * size], reinterpret_cast<char*>(&value) + (4 - size), size);
    }
    check(aclrtMemcpy(tensor.memory.get(), tensor.bytes, host.data(), host.size(), ACL_MEMCPY_HOST_TO_DEVICE));
    return tensor;
}

// Both phases of an operator. A repeatable executor outlives its launch, so it can have an owner like any other handle.
template <typename Plan, typename Launch, typename... Arguments>
void run(const Session& session, Plan plan, Launch launch, const Arguments&... arguments) {
    uint64_t size = 0;
    aclOpExecutor* made = nullptr;
    check(plan(arguments..., &size, &made));
    Executor executor(made);
    check(aclSetAclOpExecutorRepeatable(made));
    Memory workspace = allocate(size);
    check(launch(workspace.get(), size, made, session.stream.get()));
    check(aclrtSynchronizeStream(session.stream.get()));
}
