#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "distributed/transport/transport.h"
#include "tutti/error.h"

namespace tutti {
namespace {

/// A Gloo wait that times out closes every connection, so none ever does, whatever the group's own timeout is.
/// The heartbeats say when to give up.
constexpr std::chrono::hours kForEver{24 * 365 * 50};

std::vector<uint8_t> bytes_of(const std::string& text) { return {text.begin(), text.end()}; }
std::string text_of(const std::vector<uint8_t>& bytes) { return {bytes.begin(), bytes.end()}; }

class C10dWork final : public Transport::Work {
 public:
  explicit C10dWork(c10::intrusive_ptr<c10d::Work> work) : work_(std::move(work)) {}

  void wait() override { TORCH_CHECK(work_->wait(kForEver), "the wait was given up"); }
  void abort() override { work_->abort(); }

 private:
  c10::intrusive_ptr<c10d::Work> work_;
};

class C10dTransport final : public Transport {
 public:
  C10dTransport(c10::intrusive_ptr<c10d::Store> store, c10::intrusive_ptr<c10d::Backend> backend)
      : store_(std::move(store)), backend_(std::move(backend)) {}

  int rank() const override { return backend_->getRank(); }
  int size() const override { return backend_->getSize(); }

  std::unique_ptr<Work> send(const at::Tensor& tensor, int peer, int tag) override {
    std::vector tensors{tensor};
    return std::make_unique<C10dWork>(backend_->send(tensors, peer, tag));
  }

  std::unique_ptr<Work> receive(const at::Tensor& tensor, int peer, int tag) override {
    std::vector tensors{tensor};
    return std::make_unique<C10dWork>(backend_->recv(tensors, peer, tag));
  }

  void set(const std::string& key, const std::string& value) override { store_->set(key, bytes_of(value)); }

  std::string set_if_absent(const std::string& key, const std::string& value) override {
    return text_of(store_->compareSet(key, std::vector<uint8_t>(), bytes_of(value)));
  }

  std::optional<std::string> find(const std::string& key) override {
    return store_->check({key}) ? std::optional(text_of(store_->get(key))) : std::nullopt;
  }

  std::vector<std::string> get(const std::vector<std::string>& keys) override {
    std::vector<std::string> values;
    for (const std::vector<uint8_t>& value : store_->multiGet(keys)) values.push_back(text_of(value));
    return values;
  }

 private:
  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<c10d::Backend> backend_;
};

}  // namespace

std::unique_ptr<Transport> c10d_transport(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<c10d::Backend>& backend) {
  if (!store || !backend) throw Error("joining machines takes both a store and a backend.");
  if (backend->getBackendName() != "gloo") {
    throw Error("machines are joined by a Gloo backend, not by " + backend->getBackendName() + ".");
  }
  return std::make_unique<C10dTransport>(store, backend);
}

}  // namespace tutti
