// The same library, under a name of its own so that it is compiled apart, with AVX-512 and its
// bfloat16 dot products.
#include "baseline.cpp"
