"""The rules by which work is routed and roles are scaled. They know no Ray and no clock."""
