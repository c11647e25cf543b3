// anygpu.h for C++17: a session closes itself, and a failure throws.

#ifndef ANYGPU_HPP
#define ANYGPU_HPP

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "anygpu.h"

namespace anygpu {

class Error : public std::runtime_error {
  public:
    Error(anygpu_status status, const std::string &message)
        : runtime_error(message), status_(status) {}
    anygpu_status status() const noexcept { return status_; }

  private:
    anygpu_status status_;
};

inline void check(anygpu_status status) {
    if (status != ANYGPU_OK) throw Error(status, anygpu_last_error());
}

// A view: it owns neither its name nor its elements.
struct Tensor : anygpu_tensor {
    explicit Tensor(const char *called = nullptr) : anygpu_tensor{called, nullptr, 0, 0, {}} {}

    // Of an array, a vector or a span.
    template <class Elements>
    Tensor(const char *called, const Elements &elements, const std::vector<int64_t> &sizes)
        : Tensor(called) {
        if (sizes.size() > ANYGPU_MAX_RANK)
            throw Error(ANYGPU_BAD_SIZE, "a tensor has too many axes");
        data = const_cast<void *>(static_cast<const void *>(std::data(elements)));
        bytes = std::size(elements) * sizeof *std::data(elements);
        rank = static_cast<int32_t>(sizes.size());
        std::copy(sizes.begin(), sizes.end(), shape);
    }

    std::vector<int64_t> sizes() const { return {shape, shape + rank}; }
    template <class T> const T *begin() const { return static_cast<const T *>(data); }
    template <class T> const T *end() const { return begin<T>() + bytes / sizeof(T); }
    template <class T> std::vector<T> copy() const { return {begin<T>(), end<T>()}; }
};

class Session {
  public:
    Session(const anygpu_model &model, const anygpu_options &options) : model_(&model) {
        anygpu_session *opened = nullptr;
        check(anygpu_open(&model, &options, &opened));
        session_.reset(opened);
    }

    // The outputs of these names, or else all. They last until the next run.
    std::vector<Tensor> run(const std::vector<Tensor> &inputs,
                            const std::vector<const char *> &names = {}) {
        std::vector<Tensor> outputs(names.begin(), names.end());
        while (names.empty() && anygpu_output(model_, outputs.size())) outputs.emplace_back();
        static_assert(sizeof(Tensor) == sizeof(anygpu_tensor), "their arrays must be alike");
        check(anygpu_run(get(), inputs.data(), inputs.size(), outputs.data(), outputs.size()));
        return outputs;
    }

    void prepare(const std::vector<anygpu_resource> &inputs,
                 std::vector<anygpu_resource> &outputs) {
        check(anygpu_prepare(get(), inputs.data(), inputs.size(), outputs.data(), outputs.size()));
    }

    void record(void *commands, uint32_t frame, const std::vector<anygpu_resource> &inputs,
                const std::vector<anygpu_resource> &outputs) {
        check(anygpu_record(get(), commands, frame, inputs.data(), inputs.size(), outputs.data(),
                            outputs.size()));
    }

    void check_frame(uint32_t frame) { check(anygpu_check(get(), frame)); }
    std::string device_name() const { return anygpu_device_name(get()); }
    std::string profile_name() const { return anygpu_profile_name(get()); }
    anygpu_session *get() const noexcept { return session_.get(); }

  private:
    const anygpu_model *model_;
    std::unique_ptr<anygpu_session, anygpu_status (*)(anygpu_session *)> session_{nullptr,
                                                                                  anygpu_close};
};

} // namespace anygpu

#endif
