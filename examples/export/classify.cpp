// Prints the five likeliest classes of each photo: classify WEIGHTS PHOTO.ppm...

#include <algorithm>
#include <iostream>
#include <numeric>

#include "anygpu.hpp"
#include "picture.hpp"
#include "resnet50.h"

int main(int count, char **arguments) try {
    if (count < 3) throw std::runtime_error("usage: classify WEIGHTS PHOTO.ppm...");
    anygpu_options options{};
    options.weights = arguments[1];
    options.cache = "pipelines";
    anygpu::Session session(resnet50_model, options);
    std::cout << "On " << session.device_name() << '\n';

    for (int i = 2; i < count; i++) {
        Picture photo = read_picture(arguments[i]);
        // The GPU resizes, crops and normalises it, as the export's options have said.
        anygpu::Tensor pixels(resnet50_input_pixel_values, photo.rgba,
                              {photo.height, photo.width, 4});
        std::vector<float> logits = session.run({pixels})[0].copy<float>();

        std::vector<size_t> classes(logits.size());
        std::iota(classes.begin(), classes.end(), 0);
        std::sort(classes.begin(), classes.end(),
                  [&](size_t a, size_t b) { return logits[a] > logits[b]; });
        std::cout << arguments[i] << ':';
        for (size_t rank = 0; rank < 5; rank++) std::cout << ' ' << classes.at(rank);
        std::cout << '\n';
    }
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
