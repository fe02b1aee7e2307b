// What the fast path leaves for the race detector: who last wrote a block on its default stream, and who last read it.
// `races/accesses.py` takes the stamps and checks them.

#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <unordered_map>
#include <utility>

// Of Python's stable interface, whose headers need not be installed.
extern "C" {
int Py_IsInitialized();
int PyGILState_Ensure();
void PyGILState_Release(int);
void* PyEval_GetFrame();
void* PyFrame_GetBack(void*);
void* PyFrame_GetCode(void*);
int PyFrame_GetLineNumber(void*);
void Py_IncRef(void*);
void Py_DecRef(void*);
}

namespace {

struct Place { int32_t file, line; };
struct Stamp { int64_t tick, start, bytes; int32_t op; Place place; };  // there is none while `bytes` is 0

std::atomic<const int64_t*> ticks;  // of the default streams, while races are looked for
thread_local bool off_default_stream, stamps_paused;
int (*file_number)(void* code);  // 0 for code that is not the user's

// The innermost frame of the user's. Running Python for each call would be slow, and would swallow a signal's exception.
Place here() {
  static auto& files = *new std::unordered_map<void*, int>();  // under the GIL. It owns a reference to each code object.
  Place place{};
  if (!Py_IsInitialized()) return place;
  const int gil = PyGILState_Ensure();
  if (files.size() > 20000)
    for (const auto& [code, file] : std::exchange(files, {})) Py_DecRef(code);
  void* frame = PyEval_GetFrame();
  Py_IncRef(frame);
  while (frame) {
    void* code = PyFrame_GetCode(frame);
    const auto known = files.find(code);
    const bool is_new = known == files.end();
    const int file = is_new ? file_number(code) : known->second;
    if (!is_new || !files.emplace(code, file).second) Py_DecRef(code);
    if (file) place = {file, PyFrame_GetLineNumber(frame)};
    Py_DecRef(std::exchange(frame, file ? nullptr : PyFrame_GetBack(frame)));
  }
  PyGILState_Release(gil);
  return place;
}

// How many bytes from its first are all the tensor's own.
int64_t unbroken_bytes(const at::Tensor& tensor) {
  if (!tensor.numel() || tensor.is_non_overlapping_and_dense()) return tensor.numel() * tensor.itemsize();
  return (tensor.stride(-1) == 1 ? tensor.size(-1) : 1) * tensor.itemsize();
}

Stamp stamp_of(const at::Tensor& tensor, int64_t tick, int op, Place place) {
  return {tick, static_cast<int64_t>(tensor.storage_offset() * tensor.itemsize()), unbroken_bytes(tensor), op, place};
}

}  // namespace

extern "C" {

void track(const int64_t* default_ticks, int (*number)(void*)) { file_number = number, ticks = default_ticks; }

void leave_default_stream(bool is_off) { off_default_stream = is_off; }

void pause_stamps(bool paused) { stamps_paused = paused; }

}
