// GPUs for tests, loaded through GGML_BACKEND_PATH: each is llama.cpp's RPC backend, served on loopback by a thread
// of the process that uses it. Memory is capped across processes, and an allocation over the cap fails.
//
//   RPC_GPUS_MIB      each GPU's memory, with commas between
//   RPC_GPUS_FOLDER   where each process notes what it holds
//   RPC_GPUS_BACKEND  the backend's name; as CUDA, the GPUs also heed CUDA_VISIBLE_DEVICES
#include "ggml-backend-impl.h"
#include "ggml-rpc.h"

#include <arpa/inet.h>
#include <signal.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

namespace {

struct Gpu {
    std::string name;
    size_t capacity, held = 0;
};

thread_local Gpu * served = nullptr;  // on a server's thread, the CPU's memory is this GPU's
std::vector<ggml_backend_dev_t> devices;
ggml_backend_reg registry;
ggml_backend_buffer_type_i cpu_buffers;
ggml_backend_device_i cpu_device;
void (*cpu_free)(ggml_backend_buffer_t);

std::vector<std::string> split(const std::string & text) {
    std::vector<std::string> parts;
    std::stringstream stream(text);
    for (std::string part; std::getline(stream, part, ',');) parts.push_back(part);
    return parts;
}

std::filesystem::path folder() { return std::filesystem::path(getenv("RPC_GPUS_FOLDER")) / served->name; }

size_t free_bytes() {
    size_t used = 0;
    for (const auto & note : std::filesystem::directory_iterator(folder())) {
        size_t bytes = 0;
        std::ifstream(note.path()) >> bytes;
        if (kill(std::stoi(note.path().filename()), 0) == 0) used += bytes;
    }
    return served->capacity - std::min(used, served->capacity);
}

void hold(ptrdiff_t bytes) { std::ofstream(folder() / std::to_string(getpid())) << (served->held += bytes); }

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    if (served && size > free_bytes()) return nullptr;
    ggml_backend_buffer_t buffer = cpu_buffers.alloc_buffer(type, size);
    if (served && buffer) {
        hold(size);
        cpu_free = buffer->iface.free_buffer;
        buffer->iface.free_buffer = [](ggml_backend_buffer_t freed) { hold(-freed->size), cpu_free(freed); };
    }
    return buffer;
}

void report_memory(ggml_backend_dev_t device, size_t * free, size_t * total) {
    if (!served) return cpu_device.get_memory(device, free, total);
    *free = free_bytes(), *total = served->capacity;
}

int unused_port() {
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(probe, (sockaddr *) &address, size) || getsockname(probe, (sockaddr *) &address, &size)) abort();
    close(probe);
    return ntohs(address.sin_port);
}

bool is_listening(int port) {
    char entry[64];
    snprintf(entry, sizeof entry, ":%04X 00000000:0000 0A", port);
    std::ifstream table("/proc/net/tcp");
    for (std::string line; std::getline(table, line);)
        if (line.find(entry) != std::string::npos) return true;
    return false;
}

void add(Gpu * gpu, ggml_backend_dev_t cpu) {
    int port = unused_port();
    std::string endpoint = "127.0.0.1:" + std::to_string(port);
    std::thread([=]() mutable {
        served = gpu;
        std::filesystem::create_directories(folder());
        ggml_backend_rpc_start_server(endpoint.c_str(), nullptr, 1, 1, &cpu);
    }).detach();
    while (!is_listening(port)) usleep(1000);
    devices.push_back(ggml_backend_reg_dev_get(ggml_backend_rpc_add_server(endpoint.c_str()), 0));
    devices.back()->reg = &registry;
    ggml_backend_dev_init(devices.back(), nullptr);  // holds the connection open
}

}  // namespace

extern "C" ggml_backend_reg_t ggml_backend_init() {
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    cpu_device = cpu->iface, cpu_buffers = ggml_backend_cpu_buffer_type()->iface;
    cpu->iface.get_memory = report_memory, ggml_backend_cpu_buffer_type()->iface.alloc_buffer = allocate;

    registry = *ggml_backend_rpc_reg();
    registry.iface.get_name = [](ggml_backend_reg_t) -> const char * { return getenv("RPC_GPUS_BACKEND"); };
    registry.iface.get_device_count = [](ggml_backend_reg_t) { return devices.size(); };
    registry.iface.get_device = [](ggml_backend_reg_t, size_t index) { return devices[index]; };

    std::vector<std::string> sizes = split(getenv("RPC_GPUS_MIB")), visible;
    for (size_t index = 0; index < sizes.size(); index++) visible.push_back(std::to_string(index));
    const char * chosen = getenv("CUDA_VISIBLE_DEVICES");
    if (chosen && ggml_backend_reg_name(&registry) == std::string("CUDA")) visible = split(chosen);
    for (const std::string & index : visible) add(new Gpu{index, std::stoul(sizes.at(std::stoi(index))) << 20}, cpu);
    return &registry;
}
