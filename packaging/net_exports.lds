/* Exports the tables of the net plugin and nothing else. */
{
  global: ncclNetPlugin_v*;
  local: *;
};
