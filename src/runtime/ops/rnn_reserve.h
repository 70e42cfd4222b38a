// What cuDNN or oneDNN keeps from a recurrent layer's forward pass for its backward pass.
//
// Its size and its layout are the library's secret, so it can be neither sharded nor gathered. In a plan it is a value
// of batch x bytes, which is split and moved like any other. Only the very tensor that a forward kernel gave leads back
// to the library's buffers. Given any other, the backward kernel runs the forward pass again.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace tutti {

/// A tensor of bytes that keeps `buffers` alive, and has the memory of the first if that is large enough.
at::Tensor make_reserve(at::IntArrayRef sizes, std::vector<at::Tensor> buffers);

/// The buffers, or none. They are given only once, since a backward pass writes to them. Any thread may call it.
std::vector<at::Tensor> claim_reserve(const at::Tensor& reserve);

}  // namespace tutti
