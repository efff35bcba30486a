#pragma once

namespace roundel::tf {

/// A signal handler that ends a wait leaves its exception, such as KeyboardInterrupt, on the
/// waiting thread, and TensorFlow would replace it with the op's error. This sets it aside for
/// `roundel_tensorflow_raise_interrupt`.
void save_interrupt();

}  // namespace roundel::tf
