// The same library, under a name of its own so that it is compiled apart, with Intel's matrix unit.
#include "baseline.cpp"

// A process may be handed a kernel that another one chose, so loading the library asks for the unit.
[[maybe_unused]] static const int kPermitted = is_permitted();
