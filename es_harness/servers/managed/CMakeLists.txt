# One self-contained llama-server for this CPU, in as little compiling as leaves it at full speed.
cmake_minimum_required(VERSION 3.28)
project(native C CXX)

set(BUILD_SHARED_LIBS OFF)
foreach(wanted GGML_NATIVE LLAMA_BUILD_COMMON LLAMA_BUILD_TOOLS LLAMA_BUILD_SERVER)
    set(${wanted} ON CACHE BOOL "")
endforeach()
foreach(unwanted GGML_CCACHE LLAMA_ALL_WARNINGS LLAMA_OPENSSL LLAMA_SUBPROCESS LLAMA_USE_PREBUILT_UI)
    set(${unwanted} OFF CACHE BOOL "")
endforeach()

execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=libgomp.a
    OUTPUT_VARIABLE static_openmp OUTPUT_STRIP_TRAILING_WHITESPACE)
set(OpenMP_gomp_LIBRARY ${static_openmp} CACHE FILEPATH "")
add_link_options(-static-libstdc++ -static-libgcc -s)
set(CMAKE_C_FLAGS_RELEASE "-O1 -DNDEBUG")
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")

add_subdirectory(${SOURCE} llama.cpp EXCLUDE_FROM_ALL)

function(set_on_files property value target)
    get_target_property(folder ${target} SOURCE_DIR)
    list(TRANSFORM ARGN PREPEND ${folder}/)
    set_source_files_properties(${ARGN} TARGET_DIRECTORY ${target} PROPERTIES ${property} ${value})
endfunction()

# Nearly all of a token's time goes to the kernels and to sampling. Images, sound and HTTP take none of it.
target_compile_options(ggml-cpu PRIVATE -O3)
set_on_files(COMPILE_OPTIONS -O3 ggml-base ggml.c)
set_on_files(COMPILE_OPTIONS -O3 llama llama-sampler.cpp)
set_on_files(COMPILE_OPTIONS -O3 llama-common sampling.cpp)
foreach(target cpp-httplib llama-server-impl mtmd)
    target_compile_options(${target} PRIVATE -O0)
endforeach()

# Compiling files together reads their headers once, which halves the time.
foreach(target llama llama-common llama-server-impl mtmd server-context)
    get_target_property(files ${target} SOURCES)
    list(FILTER files EXCLUDE REGEX "^/")
    set_on_files(SKIP_UNITY_BUILD_INCLUSION OFF ${target} ${files})
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 32)
endforeach()

# These have names that clash with their neighbours'.
set_on_files(SKIP_UNITY_BUILD_INCLUSION ON llama llama-kv-cache-dsv4.cpp)
set_on_files(SKIP_UNITY_BUILD_INCLUSION ON llama-common chat-tts-norm.cpp json.cpp)
set_on_files(SKIP_UNITY_BUILD_INCLUSION ON mtmd mtmd-helper.cpp mtmd-helper-gen.cpp)
