// Reads and writes binary PPM, so that the examples need no library for pictures.

#pragma once

#include <cstdint>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

struct Picture {
    uint32_t width = 0, height = 0;
    std::vector<uint8_t> rgba;
};

inline Picture read_picture(const std::string &path) {
    std::ifstream file(path, std::ios::binary);
    auto field = [&file]() -> std::istream & {
        for (std::string comment; (file >> std::ws).peek() == '#';) std::getline(file, comment);
        return file;
    };
    Picture picture;
    std::string kind;
    int white = 0;
    field() >> kind, field() >> picture.width, field() >> picture.height, field() >> white;
    file.get();
    for (size_t i = 0; file && i < size_t{picture.width} * picture.height * 4; i++)
        picture.rgba.push_back(static_cast<uint8_t>(i % 4 == 3 ? 255 : file.get()));
    if (!file || kind != "P6" || white != 255)
        throw std::runtime_error(path + " is not a binary PPM of 8 bits");
    return picture;
}

inline void write_picture(const std::string &path, const uint8_t *rgba, uint32_t width,
                          uint32_t height, size_t pitch) {
    std::ofstream file(path, std::ios::binary);
    file << "P6 " << width << ' ' << height << " 255\n";
    for (size_t y = 0; y < height; y++)
        for (size_t x = 0; x < width; x++)
            file.write(reinterpret_cast<const char *>(rgba + y * pitch + 4 * x), 3);
    if (!file.flush()) throw std::runtime_error("cannot write " + path);
}
