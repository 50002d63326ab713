// The two cells, as torch defines them, on N vectors of units.
//
// Forward gets each gate's two products with their biases, as x(gate) and h(gate), and updates the
// state. save(k, value) keeps kGates + 1 values for backward.
//
// Backward gets those as saved(k), and the h that the step started from. It turns the state's
// gradient into that of the state before, less the share that goes through W_hh. It gives the
// gradient of each gate's two products to d(gate, of x's, of h's).
#pragma once

#include "simd/maths.h"

namespace sase::recurrent {
namespace {

// Several vectors at once let the core overlap their long chains of dependent steps.
template <int N>
struct Vectors {
  Vec at[N];

#define SASE_OPERATOR(op)                                               \
  friend SASE_INLINE Vectors operator op(Vectors a, const Vectors& b) { \
    SASE_EACH(i) a.at[i] = a.at[i] op b.at[i];                          \
    return a;                                                           \
  }
  SASE_OPERATOR(+)
  SASE_OPERATOR(-)
  SASE_OPERATOR(*)
#undef SASE_OPERATOR

  friend SASE_INLINE Vectors operator-(float a, Vectors b) {
    SASE_EACH(i) b.at[i] = a - b.at[i];
    return b;
  }
  friend SASE_INLINE Vectors sigmoid(Vectors x) { return precise_sigmoid(x.at), x; }
  friend SASE_INLINE Vectors tanh(Vectors x) { return precise_tanh(x.at), x; }
};

template <class V>
struct State {
  V h, c;
};

struct Lstm {
  static constexpr int kGates = 4;
  static constexpr bool kHasC = true, kSameGradients = true;

  template <class V, class X, class H, class Save>
  static SASE_INLINE void forward(State<V>& state, X x, H h, Save save) {
    const V i = sigmoid(x(0) + h(0)), g = tanh(x(2) + h(2)), f = sigmoid(x(1) + h(1));
    save(0, i), save(1, f), save(2, g), save(4, state.c);
    state.c = f * state.c + i * g;
    const V o = sigmoid(x(3) + h(3));
    save(3, o);
    state.h = o * tanh(state.c);
  }

  template <class V, class Saved, class D>
  static SASE_INLINE void backward(State<V>& grad, Saved saved, V, D d) {
    const V i = saved(0), f = saved(1), g = saved(2), o = saved(3), c_before = saved(4);
    const V tanh_c = tanh(f * c_before + i * g);
    const V dc = grad.c + grad.h * o * (1.f - tanh_c * tanh_c);
    const auto both = [&](int gate, V value) SASE_INLINED { d(gate, value, value); };
    both(0, dc * g * i * (1.f - i));
    both(1, dc * c_before * f * (1.f - f));
    both(2, dc * i * (1.f - g * g));
    both(3, grad.h * tanh_c * o * (1.f - o));
    grad = {V{}, dc * f};
  }
};

struct Gru {
  static constexpr int kGates = 3;
  static constexpr bool kHasC = false, kSameGradients = false;

  template <class V, class X, class H, class Save>
  static SASE_INLINE void forward(State<V>& state, X x, H h, Save save) {
    const V r = sigmoid(x(0) + h(0)), z = sigmoid(x(1) + h(1)), hn = h(2);
    const V n = tanh(x(2) + r * hn);
    save(0, r), save(1, z), save(2, n), save(3, hn);
    state.h = (1.f - z) * n + z * state.h;
  }

  template <class V, class Saved, class D>
  static SASE_INLINE void backward(State<V>& grad, Saved saved, V h_before, D d) {
    const V r = saved(0), z = saved(1), n = saved(2), hn = saved(3);
    const V dn = grad.h * (1.f - z) * (1.f - n * n);
    const V dr = dn * hn * r * (1.f - r), dz = grad.h * (h_before - n) * z * (1.f - z);
    d(0, dr, dr), d(1, dz, dz), d(2, dn, dn * r);
    grad.h = grad.h * z;
  }
};

}  // namespace
}  // namespace sase::recurrent
