file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
recfuse_objects(recfuse_passes ${sources})
