# Records the commit of the checkout that is built, if it is one, for a measurement's provenance.
execute_process(COMMAND git ls-files CMakeLists.txt WORKING_DIRECTORY "${CMAKE_SOURCE_DIR}"
                OUTPUT_VARIABLE EP_TRACKED ERROR_QUIET)
if(EP_TRACKED)
  execute_process(COMMAND git describe --always --dirty --abbrev=40 --exclude=*
                  WORKING_DIRECTORY "${CMAKE_SOURCE_DIR}" OUTPUT_VARIABLE EP_COMMIT ERROR_QUIET)
  file(WRITE "${CMAKE_BINARY_DIR}/COMMIT" "${EP_COMMIT}")
  install(FILES "${CMAKE_BINARY_DIR}/COMMIT" DESTINATION ep_plugin)
endif()
