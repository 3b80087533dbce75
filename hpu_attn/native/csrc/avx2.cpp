// The same library, under a name of its own so that it is compiled apart, with AVX2.
#include "baseline.cpp"
